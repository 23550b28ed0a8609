import {
  Activity,
  Database,
  Layers,
  Map as MapIcon,
  Radio,
  Settings,
  Workflow,
} from "lucide-react";
import { Suspense, useEffect } from "react";
import { NavLink, Outlet, useRouteError } from "react-router";
import { ApiError } from "../api/client";
import { queries, useStatus } from "../api/queries";
import { setToken, useToken } from "../api/session";
import { Empty, Failure, LinkButton, Loading, Notice, Page, Toasts } from "../ui";
import { Brand, SignIn } from "./SignIn";
import "./shell.css";

const PLACES = [
  { to: "/", title: "Live map", icon: MapIcon },
  { to: "/feeds", title: "Feeds", icon: Radio },
  { to: "/sources", title: "Sources", icon: Database },
  { to: "/analytics", title: "Analytics", icon: Workflow },
  { to: "/layers", title: "Layers", icon: Layers },
  { to: "/health", title: "Health", icon: Activity },
  { to: "/settings", title: "Settings", icon: Settings },
];

export function Shell() {
  return useToken() ? <SignedIn /> : <SignIn />;
}

function SignedIn() {
  const { error, errorUpdatedAt, dataUpdatedAt } = useStatus();
  useEffect(() => {
    // A read token is of no use here.
    if (error instanceof ApiError && error.status === 403) setToken(null);
  }, [error]);
  return (
    <div className="shell">
      <a className="skip button" href="#content">
        Skip to the page
      </a>
      <nav aria-label="Main">
        <Brand />
        {PLACES.map(({ to, title, icon: Icon }) => (
          <NavLink key={to} to={to}>
            <Icon />
            {title}
          </NavLink>
        ))}
      </nav>
      {errorUpdatedAt > dataUpdatedAt && <LostConnection />}
      <main id="content" tabIndex={-1}>
        <Suspense fallback={<Loading />}>
          <Outlet />
        </Suspense>
      </main>
      <Toasts />
    </div>
  );
}

function LostConnection() {
  // When this goes the server is back, and whatever failed meanwhile is asked for again.
  useEffect(
    () => () =>
      void queries.refetchQueries({
        type: "active",
        predicate: ({ state }) => state.status === "error",
      }),
    [],
  );
  return (
    <div className="connection">
      <Notice tone="warn">
        The connection to the server is lost. Trying again; your unsaved edits are kept.
      </Notice>
    </div>
  );
}

export function Crashed() {
  return (
    <Page title="This page could not be shown" summary="Your unsaved edits are kept.">
      <Failure error={useRouteError()} onRetry={() => location.reload()} />
    </Page>
  );
}

export function NoSuchPage() {
  return (
    <Empty
      title="There is no such page"
      action={<LinkButton to="/">Go to the live map</LinkButton>}
    />
  );
}
