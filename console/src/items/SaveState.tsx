/** What the wizard and the editor both show of saving. */
import { useState } from "react";
import { problemOf, sentenceOf } from "../api/client";
import { asMapping, combined } from "../forms/values";
import { Button, Confirm, Dialog, Loading, Notice, Prose } from "../ui";
import { draftOf, type Editing, type Item, useConverted } from "./useEditing";
import "./items.css";

export function SaveFailure({ editing }: { editing: Editing }) {
  const { saving, conflict } = editing;
  if (conflict) return <Conflict editing={editing} theirs={conflict.theirs} />;
  if (!saving.error) return null;
  return (
    <Notice tone="bad">
      <strong>Not saved.</strong> <Prose text={sentenceOf(problemOf(saving.error))} /> Your edits
      are kept.
    </Notice>
  );
}

function Conflict({ editing, theirs }: { editing: Editing; theirs?: Item }) {
  const { draft, restart } = editing;
  const mine = useConverted(editing.proposal).data;
  const { base } = draftOf(theirs);

  function overwrite() {
    restart({ ...draft, base });
    editing.saving.mutate({ ...draft, base });
  }

  function combine() {
    const settings = asMapping(combined(draft.base?.settings, mine?.settings, base?.settings));
    const hasOwnText = draft.text !== draft.base?.text;
    restart({
      ...draft,
      base,
      settings,
      text: hasOwnText ? draft.text : (base?.text ?? ""),
      isTextNewer: false,
    });
  }

  return (
    <Dialog
      wide={Boolean(theirs)}
      title={`Someone else has ${theirs ? "changed" : "deleted"} ${draft.name}`}
      onClose={() => restart(draft)}
    >
      <p>
        Nothing has been saved, and your edits are kept.
        {theirs &&
          " Combining takes both sets of changes, with yours where they clash, for you to check and save."}
      </p>
      {theirs && !mine && <Loading />}
      {theirs && mine && (
        <div className="versions">
          <Version title="Saved by them" text={theirs.text} other={mine.text} />
          <Version title="Yours" text={mine.text} other={theirs.text} />
        </div>
      )}
      <div className="row end">
        <Button onClick={() => restart()}>Discard mine</Button>
        <Button onClick={overwrite}>{theirs ? "Save mine over theirs" : "Save it again"}</Button>
        {theirs?.settings && (
          <Button variant="primary" disabled={!mine} onClick={combine}>
            Combine both
          </Button>
        )}
      </div>
    </Dialog>
  );
}

function Version({ title, text, other }: { title: string; text: string; other: string }) {
  const others = new Set(other.split("\n"));
  const lines = text.split("\n").map((line, number) => ({
    line: `${line}\n`,
    number,
    Tag: others.has(line) ? ("span" as const) : ("mark" as const),
  }));
  return (
    <section className="stack tight" aria-label={title}>
      <h3>{title}</h3>
      <pre>
        {lines.map(({ line, number, Tag }) => (
          <Tag key={number}>{line}</Tag>
        ))}
      </pre>
    </section>
  );
}

export function DiscardButton({
  editing,
  onDiscarded,
}: {
  editing: Editing;
  onDiscarded?: () => void;
}) {
  const [isAsking, setAsking] = useState(false);
  if (!editing.isDirty) return null;
  function discard() {
    setAsking(false);
    editing.restart();
    onDiscarded?.();
  }
  return (
    <>
      <Button variant="quiet" onClick={() => setAsking(true)}>
        Discard edits
      </Button>
      {isAsking && (
        <Confirm
          title="Discard your edits?"
          action="Discard"
          onConfirm={discard}
          onClose={() => setAsking(false)}
        >
          <p>What you have changed since the last save will be lost.</p>
        </Confirm>
      )}
    </>
  );
}
