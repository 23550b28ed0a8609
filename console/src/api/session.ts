import { useSyncExternalStore } from "react";

const KEY = "wakeline.token";
const listeners = new Set<() => void>();

export const token = () => localStorage.getItem(KEY);

/** Signs in, or with null, out. */
export function setToken(value: string | null) {
  if (value) localStorage.setItem(KEY, value);
  else localStorage.removeItem(KEY);
  for (const listener of listeners) listener();
}

function subscribe(listener: () => void) {
  listeners.add(listener);
  window.addEventListener("storage", listener);
  return () => {
    listeners.delete(listener);
    window.removeEventListener("storage", listener);
  };
}

export const useToken = () => useSyncExternalStore(subscribe, token);

/** Signs in by `?token=`, and keeps the token out of the history and of copied links. */
export function takeTokenFromAddress() {
  const address = new URL(location.href);
  const offered = address.searchParams.get("token");
  if (offered === null) return;
  setToken(offered);
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}
