import { useMutation } from "@tanstack/react-query";
import { useState } from "react";
import { ApiError, api } from "../api/client";
import { queries } from "../api/queries";
import { setToken } from "../api/session";
import { Button, Field, Prose, useTitle } from "../ui";
import logo from "./logo.svg";

const HELP =
  "The value of `WAKELINE_TOKEN`, or the one made at first start. `wakeline serve` says where it is.";

export function Brand() {
  return (
    <div className="brand">
      <img src={logo} alt="" width={26} height={26} />
      Wakeline
    </div>
  );
}

function refusal(error: Error) {
  const status = error instanceof ApiError ? error.status : 401;
  return status === 401 || status === 403 ? "That is not this server's main token." : error.message;
}

export function SignIn() {
  useTitle("Sign in");
  const [offered, setOffered] = useState("");
  const signIn = useMutation({
    mutationFn: (token: string) =>
      api.GET("/api/status", { headers: { Authorization: `Bearer ${token}` } }),
    onSuccess(_reply, token) {
      queries.removeQueries();
      setToken(token);
    },
    meta: { showsOwnError: true },
  });
  return (
    <main className="sign-in">
      <form
        className="card"
        onSubmit={(event) => {
          event.preventDefault();
          signIn.mutate(offered.trim());
        }}
      >
        <Brand />
        <h1>Sign in</h1>
        <Field
          label="Token"
          help={<Prose text={HELP} />}
          error={signIn.error && <span role="alert">{refusal(signIn.error)}</span>}
        >
          {(control) => (
            <input
              {...control}
              type="password"
              required
              autoComplete="current-password"
              value={offered}
              onChange={(event) => setOffered(event.target.value)}
            />
          )}
        </Field>
        <Button type="submit" variant="primary" busy={signIn.isPending}>
          Sign in
        </Button>
      </form>
    </main>
  );
}
