import { useEffect, useState } from "react";
import { Notice, Prose, type Tone } from "./States";

interface Toast {
  text: string;
  tone: Tone;
}

let show: (toast: Toast) => void = () => {};

/** Says for a few seconds what has just happened. */
export const toast = (text: string, tone: Tone = "good") => show({ text, tone });

export function Toasts() {
  const [shown, setShown] = useState<Toast>();
  useEffect(() => {
    show = setShown;
    const timer = setTimeout(() => setShown(undefined), shown?.tone === "bad" ? 10_000 : 4000);
    return () => clearTimeout(timer);
  }, [shown]);
  return (
    <div className="toasts" aria-live="polite">
      {shown && (
        <Notice tone={shown.tone}>
          <Prose text={shown.text} />
        </Notice>
      )}
    </div>
  );
}
