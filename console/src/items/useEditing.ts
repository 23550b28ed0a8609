import { keepPreviousData, useMutation, useQuery } from "@tanstack/react-query";
import { useEffect, useRef, useState } from "react";
import { ApiError, api, type Models, reply } from "../api/client";
import { queries, refreshStatus } from "../api/queries";
import { type Kind, readItem } from "../api/resources";
import { isSame, type Settings } from "../forms/values";
import { toast } from "../ui";
import { type Draft, keepUnsaved, unsaved } from "./unsaved";

export type Item = Omit<Models["Item"], "status">;

export function draftOf(item: Item | undefined): Draft {
  if (!item) return { name: "", text: "", settings: {} };
  const content = { text: item.text, settings: item.settings ?? {} };
  return {
    ...content,
    name: item.name,
    base: { ...content, version: item.version },
    isTextNewer: true,
  };
}

/** What the API takes. Settings are written into the text, which keeps its comments. */
export const contentOf = ({ text, settings, isTextNewer }: Draft) =>
  isTextNewer ? { text } : { text, settings };

/** A value once it has stopped changing. */
export function useSettled<T>(value: T): T {
  const json = JSON.stringify(value);
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(JSON.parse(json)), 300);
    return () => clearTimeout(timer);
  }, [json]);
  return settled;
}

export type Editing = ReturnType<typeof useEditing>;

/** An item that is being made or changed. Until the first edit it follows the saved one. */
export function useEditing(kind: Kind, item: Item | undefined, onSaved: (item: Item) => void) {
  const [edited, setEdited] = useState(() => unsaved(kind, item?.name));
  const [conflict, setConflict] = useState<{ theirs?: Item }>();
  const draft = edited ?? draftOf(item);

  function replace(next: Draft | undefined) {
    keepUnsaved(kind, item?.name, next);
    setEdited(next);
  }

  function edit(changes: Partial<Draft>) {
    replace({ ...(unsaved(kind, item?.name) ?? draft), ...changes });
    if (saving.isError) saving.reset();
  }

  const isOpen = useRef(true);
  useEffect(
    () => () => {
      isOpen.current = false;
    },
    [],
  );

  async function findConflict() {
    try {
      const theirs = await readItem(kind, draft.name);
      if (theirs.version !== draft.base?.version) setConflict({ theirs });
    } catch (error) {
      if (error instanceof ApiError && error.status === 404) setConflict({});
    }
  }

  const saving = useMutation({
    mutationFn: (sent: Draft) =>
      reply(
        api.PUT("/api/{kind}/{name}", {
          params: { path: { kind, name: sent.name } },
          body: { ...contentOf(sent), version: sent.base?.version, create: !sent.base },
        }),
      ),
    onMutate: () => unsaved(kind, item?.name),
    async onSuccess(saved, _sent, before) {
      const latest = unsaved(kind, item?.name);
      queries.setQueryData(["item", kind, saved.name], saved);
      replace(undefined);
      // What was typed while the save was under way stays, as an edit of the saved item.
      if (latest && latest !== before) {
        const later = { ...latest, name: saved.name, base: draftOf(saved).base };
        keepUnsaved(kind, saved.name, later);
        if (item) setEdited(later);
      }
      void refreshStatus();
      void queries.invalidateQueries({ queryKey: ["secrets"] });
      toast(`Saved ${saved.name}.`);
      if (isOpen.current) onSaved(saved);
    },
    async onError(error) {
      if (item && error instanceof ApiError && [404, 409].includes(error.status))
        await findConflict();
    },
    meta: { showsOwnError: true },
  });

  return {
    kind,
    item,
    draft,
    isDirty: edited !== undefined,
    edit,
    setSettings: (settings: Settings) => edit({ settings, isTextNewer: false }),
    /** The draft as the routes under /api/drafts take it. */
    proposal: { kind, name: item?.name, ...contentOf(draft) },
    saving,
    conflict,
    /** Goes on from this draft, or from the saved item. */
    restart(next?: Draft) {
      if (conflict?.theirs) queries.setQueryData(["item", kind, draft.name], conflict.theirs);
      replace(next);
      setConflict(undefined);
      saving.reset();
    },
  };
}

export type Proposal = Editing["proposal"];

/** The YAML and the settings, each made from the other. */
export function useConverted(proposal: Proposal) {
  const body = useSettled(proposal);
  const query = useQuery({
    queryKey: ["convert", body],
    queryFn: ({ signal }) => reply(api.POST("/api/drafts/convert", { body, signal })),
    placeholderData: keepPreviousData,
    gcTime: 0,
  });
  return {
    data: query.data,
    error: query.error,
    isCurrent: isSame(body, proposal) && query.isSuccess && !query.isPlaceholderData,
  };
}

export function useValidation(proposal: Proposal, isWanted: boolean) {
  // Settled together, or the empty draft that came before would be checked.
  const { enabled, ...body } = useSettled({ ...proposal, enabled: isWanted });
  return useQuery({
    queryKey: ["validate", body],
    queryFn: ({ signal }) => reply(api.POST("/api/drafts/validate", { body, signal })),
    placeholderData: keepPreviousData,
    gcTime: 0,
    enabled,
  });
}
