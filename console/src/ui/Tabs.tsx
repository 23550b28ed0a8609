import { type KeyboardEvent, type ReactNode, useId } from "react";

interface TabsProps<Key extends string> {
  label: string;
  /** Each tab's title, by its key. */
  tabs: Partial<Record<Key, string>>;
  value: Key;
  onChange: (key: Key) => void;
  /** What the chosen tab shows. */
  children: ReactNode;
}

export function Tabs<Key extends string>({
  label,
  tabs,
  value,
  onChange,
  children,
}: TabsProps<Key>) {
  const id = useId();
  const keys = Object.keys(tabs) as Key[];
  function move(event: KeyboardEvent) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const next = step && keys.at((keys.indexOf(value) + step) % keys.length);
    if (!next) return;
    onChange(next);
    document.getElementById(`${id}-${next}`)?.focus();
  }
  return (
    <>
      <div className="tabs" role="tablist" aria-label={label} onKeyDown={move}>
        {keys.map((key) => (
          <button
            key={key}
            id={`${id}-${key}`}
            type="button"
            role="tab"
            aria-selected={key === value}
            aria-controls={id}
            tabIndex={key === value ? 0 : -1}
            onClick={() => onChange(key)}
          >
            {tabs[key]}
          </button>
        ))}
      </div>
      <div className="tab-panel stack" role="tabpanel" id={id} aria-labelledby={`${id}-${value}`}>
        {children}
      </div>
    </>
  );
}
