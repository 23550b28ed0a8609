import { type ReactNode, useEffect } from "react";

export function useTitle(title: string) {
  useEffect(() => {
    document.title = `${title} · Wakeline`;
  }, [title]);
}

interface Titled {
  title: string;
  summary?: ReactNode;
  actions?: ReactNode;
  children: ReactNode;
}

export function Page({ title, summary, actions, children }: Titled) {
  useTitle(title);
  return (
    <div className="page">
      <header className="row spread">
        <div>
          <h1>{title}</h1>
          {summary && <p className="muted">{summary}</p>}
        </div>
        <div className="row">{actions}</div>
      </header>
      {children}
    </div>
  );
}

export function Card({ title, summary, actions, children }: Titled) {
  return (
    <section className="card" aria-label={title}>
      <div className="row spread">
        <div>
          <h2>{title}</h2>
          {summary && <p className="muted">{summary}</p>}
        </div>
        {actions && <div className="row">{actions}</div>}
      </div>
      {children}
    </section>
  );
}
