import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { useRef } from "react";
import { api, problemOf, reply } from "../../api/client";
import { without } from "../../forms/values";
import { type Editing, useSettled } from "../../items/useEditing";

/** Some of an input's data, read again after each change to how it is read. */
export function useSample({ kind, item, draft }: Editing, enabled: boolean) {
  const asked = useSettled({
    kind,
    name: item?.name,
    settings: without(draft.settings, ["summary"]),
    pasted: draft.pasted,
    enabled,
  });
  const isFresh = useRef(false);
  const { enabled: isWanted, ...body } = asked;
  const query = useQuery({
    queryKey: ["sample", body],
    queryFn({ signal }) {
      const fresh = isFresh.current;
      isFresh.current = false;
      return reply(api.POST("/api/drafts/sample", { body: { ...body, fresh }, signal }));
    },
    placeholderData: keepPreviousData,
    refetchOnWindowFocus: false,
    gcTime: 0,
    enabled: isWanted,
  });
  return {
    data: query.data,
    isReading: query.isFetching || (enabled && !isWanted),
    problems: query.error ? [problemOf(query.error)] : (query.data?.problems ?? []),
    readAgain() {
      isFresh.current = true;
      void query.refetch();
    },
  };
}

export type Sampling = ReturnType<typeof useSample>;
