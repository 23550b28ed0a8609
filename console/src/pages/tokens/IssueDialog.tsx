import { useMutation, useQuery } from "@tanstack/react-query";
import { useState } from "react";
import { api, reply } from "../../api/client";
import { Failure, Field, FormDialog, Loaded, TextField } from "../../ui";
import { type IssuedToken, issued, refreshTokens } from "./tokens";
import "./tokens.css";

const SPANS = {
  "1 d": "In a day",
  "7 d": "In a week",
  "30 d": "In 30 days",
  "90 d": "In 90 days",
  "365 d": "In a year",
  "": "Never",
};

// `randomUUID` is missing on a page that came over plain HTTP from another computer.
const randomId = () => crypto.getRandomValues(new BigUint64Array(3)).join("-");

interface Props {
  /** The one that is ticked at first. */
  layer?: string;
  onIssued: (token: IssuedToken) => void;
  onClose: () => void;
}

export function IssueDialog({ layer, onIssued, onClose }: Props) {
  const [label, setLabel] = useState("");
  const [chosen, setChosen] = useState(layer ? [layer] : []);
  const [readsAll, setReadsAll] = useState(false);
  const [metrics, setMetrics] = useState(false);
  const [span, setSpan] = useState("90 d");
  // So that trying again makes no second token.
  const [request_id] = useState(randomId);
  const layers = useQuery({ queryKey: ["layers"], queryFn: () => reply(api.GET("/api/layers")) });
  const issuing = useMutation({
    async mutationFn() {
      const scope = readsAll || metrics ? null : chosen;
      if (scope?.length === 0) throw new Error("Tick the layers that it may read.");
      const body = { label, request_id, layers: scope, metrics, expires: span || null };
      const token = await reply(api.POST("/api/tokens", { body }));
      issued.set(token.id, token);
      await refreshTokens();
      onClose();
      onIssued(token);
    },
    meta: { showsOwnError: true },
  });
  const tick = (name: string, isOn: boolean) =>
    setChosen(isOn ? [...chosen, name] : chosen.filter((each) => each !== name));
  return (
    <FormDialog
      title="Issue a read token"
      action="Issue"
      busy={issuing.isPending}
      onSubmit={issuing.mutate}
      onClose={onClose}
    >
      <TextField
        label="Who is it for?"
        required
        maxLength={200}
        placeholder="The planning team's map"
        value={label}
        onChange={setLabel}
      />
      <fieldset className="scope">
        <legend className="field-label">It may read</legend>
        {!layer && (
          <label className="check">
            <input type="checkbox" checked={metrics} onChange={() => setMetrics(!metrics)} />
            Only the metrics, for Prometheus
          </label>
        )}
        {!metrics && (
          <label className="check">
            <input type="checkbox" checked={readsAll} onChange={() => setReadsAll(!readsAll)} />
            Every layer, also those that are made later
          </label>
        )}
        {!(readsAll || metrics) && (
          <Loaded query={layers}>
            {(all) =>
              all.map(({ name }) => (
                <label key={name} className="check">
                  <input
                    type="checkbox"
                    checked={chosen.includes(name)}
                    onChange={(event) => tick(name, event.target.checked)}
                  />
                  {name}
                </label>
              ))
            }
          </Loaded>
        )}
      </fieldset>
      <Field label="It expires">
        {(control) => (
          <select {...control} value={span} onChange={(event) => setSpan(event.target.value)}>
            {Object.entries(SPANS).map(([value, title]) => (
              <option key={value} value={value}>
                {title}
              </option>
            ))}
          </select>
        )}
      </Field>
      {issuing.error && <Failure error={issuing.error} />}
    </FormDialog>
  );
}
