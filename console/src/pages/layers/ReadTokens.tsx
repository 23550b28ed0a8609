import { useMutation, useQuery } from "@tanstack/react-query";
import { KeyRound } from "lucide-react";
import { useState } from "react";
import { api, type Models, reply } from "../../api/client";
import { queries } from "../../api/queries";
import { Button, Card, Confirm, Field, formatTime, Loaded, Table } from "../../ui";

type ReadToken = Models["ReadToken"];

/** The server shows a token only once, so it is remembered until the console is closed. */
let lastIssued: Models["IssuedToken"] | undefined;

const useTokens = () =>
  useQuery({ queryKey: ["tokens"], queryFn: () => reply(api.GET("/api/tokens")) });
const refresh = () => queries.invalidateQueries({ queryKey: ["tokens"] });

/** The read token that was issued here last, unless it has been revoked. */
export function useIssuedToken() {
  return useTokens().data?.some(({ id }) => id === lastIssued?.id) ? lastIssued : undefined;
}

export function IssueToken() {
  const [label, setLabel] = useState("");
  const issuing = useMutation({
    async mutationFn() {
      lastIssued = await reply(api.POST("/api/tokens", { body: { label } }));
      await refresh();
    },
  });
  return (
    <form
      className="issue-token"
      onSubmit={(event) => {
        event.preventDefault();
        issuing.mutate();
      }}
    >
      <Field label="Who is it for?">
        {(control) => (
          <input
            {...control}
            maxLength={200}
            placeholder="The planning team's map"
            value={label}
            onChange={(e) => setLabel(e.target.value)}
          />
        )}
      </Field>
      <Button variant="primary" type="submit" icon={KeyRound} busy={issuing.isPending}>
        Issue a read token
      </Button>
    </form>
  );
}

export function ReadTokens() {
  const tokens = useTokens();
  const [doomed, setDoomed] = useState<ReadToken>();
  const revoking = useMutation({
    mutationFn: (token_id: string) =>
      api.DELETE("/api/tokens/{token_id}", { params: { path: { token_id } } }),
    onSettled: () => refresh().then(() => setDoomed(undefined)),
  });
  const nameOf = (token: ReadToken) => token.label || token.id;
  const columns = [
    { title: "For", cell: nameOf },
    {
      title: "Issued",
      className: "wide-only",
      cell: (token: ReadToken) => formatTime(token.issued),
    },
    {
      title: "Revoke",
      untitled: true,
      className: "number",
      cell: (token: ReadToken) => (
        <Button aria-label={`Revoke ${nameOf(token)}`} onClick={() => setDoomed(token)}>
          Revoke
        </Button>
      ),
    },
  ];
  return (
    <Card title="Read tokens" summary="Each can read every layer, and do nothing else.">
      <Loaded query={tokens}>
        {(all) =>
          all.length ? (
            <Table label="Read tokens" columns={columns} rows={all} rowKey={({ id }) => id} />
          ) : (
            <p className="muted">
              There are none. They are issued with a layer's addresses for ArcGIS and QGIS.
            </p>
          )
        }
      </Loaded>
      {doomed && (
        <Confirm
          title={`Revoke ${nameOf(doomed)}?`}
          action="Revoke token"
          busy={revoking.isPending}
          onConfirm={() => revoking.mutate(doomed.id)}
          onClose={() => setDoomed(undefined)}
        >
          <p>Maps whose addresses carry it stop working at once.</p>
        </Confirm>
      )}
    </Card>
  );
}
