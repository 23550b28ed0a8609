import { useMutation } from "@tanstack/react-query";
import { Download } from "lucide-react";
import type { ComponentProps } from "react";
import { send } from "../api/client";
import { Button } from "../ui";

type Props = ComponentProps<typeof Button> & { address: string; file: string };

export function DownloadButton({ address, file, ...rest }: Props) {
  const saving = useMutation({
    // A plain link would need the main token in it, and browsers remember where files came from.
    async mutationFn() {
      const href = URL.createObjectURL(await (await send(address)).blob());
      Object.assign(document.createElement("a"), {
        href,
        download: file.split("/").at(-1),
      }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    },
  });
  return (
    <Button icon={Download} busy={saving.isPending} onClick={() => saving.mutate()} {...rest} />
  );
}
