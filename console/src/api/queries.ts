import { MutationCache, QueryClient, useQuery } from "@tanstack/react-query";
import { toast } from "../ui";
import { api, problemOf, reply, sentenceOf } from "./client";

/** A mutation that fails shows a toast, unless it has `meta: { showsOwnError: true }`. */
export const queries = new QueryClient({
  defaultOptions: {
    // A server on this computer is there even when the browser believes itself offline.
    queries: { retry: false, networkMode: "always" },
    mutations: { networkMode: "always" },
  },
  mutationCache: new MutationCache({
    onError(error, _variables, _result, mutation) {
      if (!mutation.meta?.showsOwnError) toast(sentenceOf(problemOf(error)), "bad");
    },
  }),
});

/** A request that hangs would stop the polling for good. */
export const inTime = (signal: AbortSignal) =>
  AbortSignal.any([signal, AbortSignal.timeout(20_000)]);

/** The state of every item, kept fresh. It also tells whether the server is there. */
export function useStatus() {
  return useQuery({
    queryKey: ["status"],
    queryFn: ({ signal }) => reply(api.GET("/api/status", { signal: inTime(signal) })),
    refetchInterval: 1500,
  });
}

export const refreshStatus = () => queries.invalidateQueries({ queryKey: ["status"] });
