import { Card, CopyButton, Field, Notice } from "../../ui";
import type { Layer } from "./layer";
import { IssueToken, ReadTokens, useIssuedToken } from "./ReadTokens";

const LOCAL = ["127.0.0.1", "localhost", "[::1]"];

function servicesOf({ name, geometry }: Layer) {
  const id = encodeURIComponent(name);
  const stream = {
    label: "ArcGIS stream layer",
    path: `/rest/services/${id}/StreamServer`,
    help: "Rows are pushed to the map as they are stored.",
  };
  return [
    {
      label: "ArcGIS feature layer",
      path: `/rest/services/${id}/FeatureServer/0`,
      help: "In ArcGIS Pro: Add Data, From Path. In Map Viewer: Add layer from URL.",
    },
    ...(geometry ? [stream] : []),
    {
      label: "QGIS connection",
      path: "/ogc",
      help: `Data Source Manager, WFS / OGC API - Features, New. Then connect, and add ${name}.`,
    },
    {
      label: "OGC API Features collection",
      path: `/ogc/collections/${id}`,
      help: "For GDAL and other clients.",
    },
  ];
}

/** What to paste into a GIS. The main token is never part of it. */
export function Addresses({ layer }: { layer: Layer }) {
  const issued = useIssuedToken();
  if (!layer.public && !issued)
    return (
      <>
        <Card
          title="Addresses"
          summary="This layer is not public, so its addresses carry a read token."
        >
          <IssueToken />
        </Card>
        <ReadTokens />
      </>
    );
  const ending = layer.public ? "" : `?token=${encodeURIComponent(issued?.token ?? "")}`;
  const summary = layer.public
    ? "This layer is public: anyone who can reach the server can read it."
    : "Copy them now. Their read token is not shown again once this page is closed.";
  return (
    <>
      <Card title="Addresses" summary={summary}>
        {servicesOf(layer).map(({ label, path, help }) => {
          const address = location.origin + path + ending;
          return (
            <Field key={path} label={label} help={help}>
              {(control) => (
                <div className="row nowrap">
                  <input
                    {...control}
                    readOnly
                    className="mono"
                    value={address}
                    onFocus={(event) => event.target.select()}
                  />
                  <CopyButton text={address} label={`Copy the address of the ${label}`} />
                </div>
              )}
            </Field>
          );
        })}
        {LOCAL.includes(location.hostname) && (
          <Notice>
            These work on this computer only. For others, start the server with <code>--host</code>{" "}
            and open the console by its network name.
          </Notice>
        )}
        {!layer.public && (
          <details>
            <summary>Use another token</summary>
            <IssueToken />
          </details>
        )}
      </Card>
      {!layer.public && <ReadTokens />}
    </>
  );
}
