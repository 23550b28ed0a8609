import { useState } from "react";
import { Cards, type Choice, choicesOf } from "../../forms/Cards";
import { Dialog, Empty, humanize } from "../../ui";
import { partNamed, type Section } from "./analytic";
import type { Analytic } from "./useAnalytic";

export type Adding = "input" | "step" | "output";

interface Group {
  title: string;
  choices: Choice[];
  choose: (name: string) => void;
}

function groupsOf(
  adding: Adding,
  { catalog, shelf, parts, isLive, add, place }: Analytic,
): Group[] {
  const group = (title: string, section: Section, components = catalog[section]): Group => ({
    title,
    choices: choicesOf(components),
    choose: (type) => add(section, type),
  });
  if (adding === "output") return [group("Outputs", "outputs")];
  if (adding === "step") {
    const tools = catalog.steps.filter((tool) => !(isLive && tool.is_batch_only));
    const titles = new Set(tools.map((tool) => tool.group));
    return [...titles].map((title) =>
      group(
        title ?? "Other",
        "steps",
        tools.filter((tool) => tool.group === title),
      ),
    );
  }
  const shelved = (["feeds", "sources"] as const).map(
    (kind): Group => ({
      title: `The workspace's ${kind}`,
      choices: shelf
        .filter((item) => item.kind === kind && !partNamed(parts, item.name))
        .map(({ name, summary, type }) => ({
          name,
          title: name,
          summary: summary ?? humanize(type ?? ""),
        })),
      choose: (name) => place(kind, name),
    }),
  );
  return [...shelved, group("A source of its own", "sources"), group("A feed of its own", "feeds")];
}

export function AddDialog({
  adding,
  analytic,
  onClose,
}: {
  adding: Adding;
  analytic: Analytic;
  onClose: () => void;
}) {
  const [search, setSearch] = useState("");
  const matches = ({ name, title, summary }: Choice) =>
    `${name} ${title} ${summary}`.toLowerCase().includes(search.trim().toLowerCase());
  const groups = groupsOf(adding, analytic)
    .map((group) => ({ ...group, choices: group.choices.filter(matches) }))
    .filter(({ choices }) => choices.length);
  return (
    <Dialog wide title={`Add ${adding === "step" ? "a" : "an"} ${adding}`} onClose={onClose}>
      <input
        type="search"
        aria-label="Search"
        placeholder="Search"
        value={search}
        onChange={(event) => setSearch(event.target.value)}
      />
      <div className="stack palette">
        {groups.map(({ title, choices, choose }) => (
          <section key={title} className="stack tight" aria-label={title}>
            <h3>{title}</h3>
            <Cards
              choices={choices}
              onChoose={(name) => {
                choose(name);
                onClose();
              }}
            />
          </section>
        ))}
        {!groups.length && <Empty title="Nothing matches" />}
      </div>
    </Dialog>
  );
}
