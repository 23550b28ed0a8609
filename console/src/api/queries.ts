import { MutationCache, QueryClient, useQuery } from "@tanstack/react-query";
import { toast } from "../ui";
import { api, problemOf, reply } from "./client";

/** A mutation that fails shows a toast, unless it has `meta: { showsOwnError: true }`. */
export const queries = new QueryClient({
  defaultOptions: {
    // A server on this computer is there even when the browser believes itself offline.
    queries: { retry: false, networkMode: "always" },
    mutations: { networkMode: "always" },
  },
  mutationCache: new MutationCache({
    onError(error, _variables, _result, mutation) {
      const { message, hint } = problemOf(error);
      if (!mutation.meta?.showsOwnError) toast(`${message} ${hint}`, "bad");
    },
  }),
});

/** The state of every item, kept fresh. It also tells whether the server is there. */
export function useStatus() {
  return useQuery({
    queryKey: ["status"],
    queryFn: ({ signal }) =>
      reply(
        api.GET("/api/status", { signal: AbortSignal.any([signal, AbortSignal.timeout(15_000)]) }),
      ),
    refetchInterval: 1500,
  });
}

export const refreshStatus = () => queries.invalidateQueries({ queryKey: ["status"] });
