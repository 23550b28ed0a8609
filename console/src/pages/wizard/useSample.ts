import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { useRef } from "react";
import { api, problemOf, reply } from "../../api/client";
import { type Settings, without } from "../../forms/values";
import { type Editing, useSettled } from "../../items/useEditing";

const requestOf = ({ kind, item, draft }: Editing) => ({
  kind,
  name: item?.name,
  settings: without(draft.settings, ["summary"]),
  pasted: draft.pasted,
});

/** What the data gives for the settings that are left out. Nothing, if it cannot be read. */
export const derive = (editing: Editing): Promise<Settings> =>
  reply(api.POST("/api/drafts/sample", { body: requestOf(editing) })).then(
    ({ derived }) => derived,
    () => ({}),
  );

/** Some of an input's data, read again after each change to how it is read. */
export function useSample(editing: Editing, enabled: boolean) {
  const { isWanted, ...body } = useSettled({ ...requestOf(editing), isWanted: enabled });
  const isFresh = useRef(false);
  const query = useQuery({
    queryKey: ["sample", body],
    async queryFn({ signal }) {
      const fresh = isFresh.current;
      isFresh.current = false;
      const found = await reply(
        api.POST("/api/drafts/sample", { body: { ...body, fresh }, signal }),
      );
      return { ...found, readWith: body.settings };
    },
    placeholderData: keepPreviousData,
    refetchOnWindowFocus: false,
    gcTime: 0,
    enabled: isWanted,
  });
  return {
    data: query.data,
    readWith: query.data?.readWith ?? {},
    isReading: query.isFetching || (enabled && !isWanted),
    problems: query.error ? [problemOf(query.error)] : (query.data?.problems ?? []),
    readAgain() {
      isFresh.current = true;
      void query.refetch();
    },
  };
}

export type Sampling = ReturnType<typeof useSample>;
