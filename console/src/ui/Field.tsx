import { type ReactNode, useId } from "react";

/** What ties a control to its label, help and error. */
export interface Labelled {
  id?: string;
  "aria-label"?: string;
  "aria-describedby"?: string;
  "aria-invalid"?: boolean;
  "aria-required"?: boolean;
}

interface FieldProps {
  label: string;
  help?: ReactNode;
  error?: ReactNode;
  children: (control: Labelled) => ReactNode;
}

/** `<Field label="Name">{(control) => <input {...control} />}</Field>` */
export function Field({ label, help, error, children }: FieldProps) {
  const id = useId();
  return (
    <div className="field">
      <label className="field-label" htmlFor={id}>
        {label}
      </label>
      {children({
        id,
        "aria-describedby": `${id}-error ${id}-help`,
        "aria-invalid": Boolean(error),
      })}
      {error && (
        <p className="field-error" id={`${id}-error`}>
          {error}
        </p>
      )}
      {help && (
        <p className="field-help" id={`${id}-help`}>
          {help}
        </p>
      )}
    </div>
  );
}
