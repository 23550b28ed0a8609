import { useMutation } from "@tanstack/react-query";
import { CirclePlay, CircleStop } from "lucide-react";
import { api, type Models } from "../api/client";
import { queries, refreshStatus, useStatus } from "../api/queries";
import type { Kind } from "../api/resources";
import { Button } from "../ui";

export type ItemStatus = Models["ItemStatus"];

export const useItems = () => useStatus().data?.items ?? [];

export const useItemStatus = (kind: Kind, name?: string) =>
  useItems().find((each) => each.kind === kind && each.name === name);

export function useSwitch({ kind, name }: ItemStatus) {
  const path = { kind, name };
  return useMutation({
    mutationFn: (action: "start" | "fresh" | "stop") =>
      action === "stop"
        ? api.POST("/api/{kind}/{name}/stop", { params: { path } })
        : api.POST("/api/{kind}/{name}/start", {
            params: { path, query: { fresh: action === "fresh" } },
          }),
    onSettled: () =>
      Promise.all([refreshStatus(), queries.invalidateQueries({ queryKey: ["runs", name] })]),
  });
}

/** Starts or stops a feed or an analytic. */
export function Switch({ status }: { status: ItemStatus }) {
  const switching = useSwitch(status);
  if (status.kind === "sources" || status.state === "invalid") return null;
  const isOn = !["stopped", "ready", "ended"].includes(status.state);
  const word = isOn ? "Stop" : status.state === "ready" ? "Run" : "Start";
  return (
    <Button
      icon={isOn ? CircleStop : CirclePlay}
      aria-label={`${word} ${status.name}`}
      busy={switching.isPending}
      onClick={() => switching.mutate(isOn ? "stop" : "start")}
    >
      <span className="wide-only">{word}</span>
    </Button>
  );
}
