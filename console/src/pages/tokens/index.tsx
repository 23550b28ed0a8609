import { useMutation } from "@tanstack/react-query";
import { KeyRound, Plus } from "lucide-react";
import { useState } from "react";
import { api } from "../../api/client";
import {
  Badge,
  Button,
  type Column,
  Confirm,
  CopyField,
  Dialog,
  Empty,
  formatAgo,
  formatTime,
  Loaded,
  Page,
  Table,
} from "../../ui";
import { IssueDialog } from "./IssueDialog";
import {
  hasExpired,
  type IssuedToken,
  nameOf,
  type ReadToken,
  refreshTokens,
  useTokens,
} from "./tokens";

const WEEK_MS = 7 * 86_400_000;

function Expiry({ token }: { token: ReadToken }) {
  if (!token.expires) return "Never";
  if (hasExpired(token)) return <Badge tone="bad">Expired</Badge>;
  const isSoon = Date.parse(token.expires) - Date.now() < WEEK_MS;
  const when = formatAgo(token.expires);
  return (
    <span title={formatTime(token.expires)}>
      {isSoon ? <Badge tone="warn">{when}</Badge> : when}
    </span>
  );
}

export default function TokensPage() {
  const tokens = useTokens();
  const [isIssuing, setIssuing] = useState(false);
  const [shown, show] = useState<IssuedToken>();
  const [doomed, setDoomed] = useState<ReadToken>();
  const revoking = useMutation({
    mutationFn: (token_id: string) =>
      api.DELETE("/api/tokens/{token_id}", { params: { path: { token_id } } }),
    onSettled: () => refreshTokens().then(() => setDoomed(undefined)),
  });
  const columns: Column<ReadToken>[] = [
    {
      title: "For",
      className: "wrapping",
      cell: (token) => (
        <>
          <strong>{nameOf(token)}</strong>
          <p className="muted small">
            Reads {token.metrics ? "/metrics" : (token.layers?.join(", ") ?? "every layer")}
          </p>
        </>
      ),
    },
    { title: "Issued", className: "wide-only muted", cell: ({ issued }) => formatTime(issued) },
    { title: "Expires", cell: (token) => <Expiry token={token} /> },
    {
      title: "Revoke",
      untitled: true,
      className: "number",
      cell: (token) => (
        <Button aria-label={`Revoke ${nameOf(token)}`} onClick={() => setDoomed(token)}>
          Revoke
        </Button>
      ),
    },
  ];
  return (
    <Page
      title="Tokens"
      summary="With a read token, ArcGIS, QGIS or a script can read layers, or Prometheus the metrics. It can do nothing else."
      actions={
        <Button variant="primary" icon={Plus} onClick={() => setIssuing(true)}>
          Issue a read token
        </Button>
      }
    >
      <Loaded query={tokens}>
        {(all) =>
          all.length ? (
            <Table label="Read tokens" columns={columns} rows={all} rowKey={({ id }) => id} />
          ) : (
            <Empty icon={KeyRound} title="No read tokens yet">
              Issue one for each team or program, so that you can revoke it alone.
            </Empty>
          )
        }
      </Loaded>
      {isIssuing && <IssueDialog onIssued={show} onClose={() => setIssuing(false)} />}
      {shown && (
        <Dialog title={`The token for ${nameOf(shown)}`} onClose={() => show(undefined)}>
          <CopyField
            label="Token"
            help={`Copy it now: the server keeps no copy. ${
              shown.metrics
                ? "Prometheus sends it to /metrics as a bearer token."
                : "A layer's page puts it into addresses for ArcGIS and QGIS."
            }`}
            text={shown.token}
            action="Copy the token"
          />
          <div className="row end">
            <Button onClick={() => show(undefined)}>Done</Button>
          </div>
        </Dialog>
      )}
      {doomed && (
        <Confirm
          title={`Revoke ${nameOf(doomed)}?`}
          action="Revoke token"
          busy={revoking.isPending}
          onConfirm={() => revoking.mutate(doomed.id)}
          onClose={() => setDoomed(undefined)}
        >
          <p>
            {doomed.metrics
              ? "Prometheus is refused at once."
              : "Maps whose addresses carry it stop working at once."}
          </p>
        </Confirm>
      )}
    </Page>
  );
}
