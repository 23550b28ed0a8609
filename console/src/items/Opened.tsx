import { useQuery } from "@tanstack/react-query";
import { Fragment, type ReactNode } from "react";
import { useParams, useSearchParams } from "react-router";
import { type Catalog, type Kind, readItem, useCatalog } from "../api/resources";
import { Failure, Loading, Page } from "../ui";
import { unsaved } from "./unsaved";
import type { Item } from "./useEditing";

export interface Opening {
  kind: Kind;
  catalog: Catalog;
  /** Undefined for one that is being made. */
  item?: Item;
}

/** Loads the item that the address names, and the components that forms are made from. */
export function Opened({
  kind,
  children,
}: {
  kind: Kind;
  children: (opening: Opening) => ReactNode;
}) {
  const { name = "new" } = useParams();
  const [search] = useSearchParams();
  const isNew = name === "new" && !search.has("saved");
  const catalog = useCatalog();
  const item = useQuery({
    queryKey: ["item", kind, name],
    queryFn: () => readItem(kind, name),
    enabled: !isNew,
    gcTime: 2000,
  });
  // Edits to an item that someone has deleted must still open.
  const base = item.error ? unsaved(kind, name)?.base : undefined;
  const known = isNew ? undefined : (item.data ?? (base && { ...base, kind, name }));
  if (catalog.data && (isNew || known)) {
    return (
      <Fragment key={`${kind}/${known?.name}`}>
        {children({ kind, catalog: catalog.data, item: known })}
      </Fragment>
    );
  }
  const failed = [catalog, item].find(({ error }) => error);
  return failed ? (
    <Page title={name}>
      <Failure error={failed.error} onRetry={failed.refetch} />
    </Page>
  ) : (
    <Loading />
  );
}
