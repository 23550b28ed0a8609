import { problemOf } from "../api/client";
import { ProblemNotice } from "../ui";
import type { Editing, useConverted } from "./useEditing";

export function YamlPane({
  editing,
  converted,
}: {
  editing: Editing;
  converted: ReturnType<typeof useConverted>;
}) {
  const { draft } = editing;
  const settings =
    (draft.isTextNewer && converted.isCurrent && converted.data?.settings) || draft.settings;
  return (
    <>
      <textarea
        className="mono yaml"
        aria-label="YAML"
        spellCheck={false}
        // Typing into text that lacks the form's last change would undo that change.
        readOnly={!draft.isTextNewer && !converted.isCurrent}
        value={draft.isTextNewer ? draft.text : (converted.data?.text ?? draft.text)}
        onChange={(event) =>
          editing.edit({ text: event.target.value, settings, isTextNewer: true })
        }
      />
      {converted.error && <ProblemNotice problem={problemOf(converted.error)} />}
    </>
  );
}
