import { useEffect, useState } from "react";

/** State that outlasts the page. */
export function useStored<T>(storage: Storage, key: string, initial: T) {
  const [value, setValue] = useState<T>(
    () => JSON.parse(storage.getItem(key) ?? "null") ?? initial,
  );
  useEffect(() => {
    try {
      storage.setItem(key, JSON.stringify(value));
    } catch {
      // There is no room for it, and an older value must not come back in its place.
      storage.removeItem(key);
    }
  }, [storage, key, value]);
  return [value, setValue] as const;
}
