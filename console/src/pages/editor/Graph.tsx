import {
  Background,
  Controls,
  type Edge,
  Handle,
  type Node,
  type NodeProps,
  Position,
  ReactFlow,
  ReactFlowProvider,
  useNodesState,
  useReactFlow,
} from "@xyflow/react";
import { CircleAlert, Database, Radio, Send, SlidersHorizontal } from "lucide-react";
import { createContext, use, useEffect, useRef, useState } from "react";
import { humanize } from "../../ui";
import { type Part, partNamed } from "./analytic";
import { layout, NODE } from "./layout";
import "@xyflow/react/style.css";

const ICONS = { feeds: Radio, sources: Database, steps: SlidersHorizontal, outputs: Send };
const FIT = { padding: { x: "20px", top: "8px", bottom: "48px" }, maxZoom: 1 } as const;
const UPRIGHT_BELOW_PX = 560;

interface GraphProps {
  parts: Part[];
  selected?: Part;
  onSelect: (id?: string) => void;
  onConnect: (from: Part, to: Part) => void;
  /** The last line of a node: what is wrong with it, or else its rate or count. */
  noteOf: (part: Part) => { text: string; isBad?: boolean };
}

// Nodes read what changes from here, so that React Flow sees only changes of wiring.
const GraphContext = createContext<GraphProps | null>(null);

function PartNode({
  id,
  sourcePosition = Position.Right,
  targetPosition = Position.Left,
}: NodeProps) {
  const graph = use(GraphContext);
  const part = graph?.parts.find((each) => each.id === id);
  if (!graph || !part) return null;
  const note = graph.noteOf(part);
  const Icon = note.isBad ? CircleAlert : ICONS[part.section];
  return (
    <>
      {(part.section === "steps" || part.section === "outputs") && (
        <Handle type="target" position={targetPosition} />
      )}
      <button
        type="button"
        className={`part ${note.isBad ? "bad" : ""}`}
        aria-pressed={id === graph.selected?.id}
        title={note.text}
      >
        <Icon />
        <strong>{part.name}</strong> <span className="muted">{humanize(part.type)}</span>{" "}
        <span className="part-note">{note.text}</span>
      </button>
      {part.section !== "outputs" && <Handle type="source" position={sourcePosition} />}
    </>
  );
}

const NODE_TYPES = { part: PartNode };

function edgesOf(parts: Part[]): Edge[] {
  return parts.flatMap((part) =>
    [...new Set([...part.from, ...part.looksAt])].flatMap((name) => {
      const source = partNamed(parts, name)?.id;
      const className = part.from.includes(name) ? undefined : "looks";
      return source
        ? {
            id: `${source} ${part.id}`,
            source,
            target: part.id,
            className,
            ariaLabel: `${name} to ${part.name}`,
          }
        : [];
    }),
  );
}

export function Graph(props: GraphProps) {
  return (
    <ReactFlowProvider>
      <GraphContext value={props}>
        <Flow {...props} />
      </GraphContext>
    </ReactFlowProvider>
  );
}

function Flow({ parts, onSelect, onConnect }: GraphProps) {
  const frame = useRef<HTMLElement>(null);
  const { fitView } = useReactFlow();
  const [nodes, setNodes, onNodesChange] = useNodesState<Node>([]);
  const [isUpright, setUpright] = useState(false);

  const sides = isUpright ? { sourcePosition: Position.Bottom, targetPosition: Position.Top } : {};
  const laidOut = JSON.stringify(
    [...layout(parts, isUpright)].map(([{ id }, position]) => ({
      id,
      type: "part",
      position,
      data: {},
      ...NODE,
      ...sides,
    })),
  );
  useEffect(() => {
    setNodes(JSON.parse(laidOut));
    // An observer is also called once at its start.
    const observer = new ResizeObserver(([entry]) => {
      setUpright(Number(entry?.contentRect.width) < UPRIGHT_BELOW_PX);
      requestAnimationFrame(() => fitView(FIT));
    });
    if (frame.current) observer.observe(frame.current);
    return () => observer.disconnect();
  }, [laidOut, setNodes, fitView]);

  const byId = (id: string) => parts.find((part) => part.id === id);
  return (
    <section className="graph" ref={frame} aria-label="Graph">
      <ReactFlow
        nodes={nodes}
        onNodesChange={onNodesChange}
        edges={edgesOf(parts)}
        nodeTypes={NODE_TYPES}
        fitView
        fitViewOptions={FIT}
        minZoom={0.25}
        nodesDraggable={false}
        nodesFocusable={false}
        edgesFocusable={false}
        elementsSelectable={false}
        deleteKeyCode={null}
        panActivationKeyCode={null}
        onNodeClick={(_event, { id }) => onSelect(id)}
        onPaneClick={() => onSelect(undefined)}
        onConnect={({ source, target }) => {
          const [from, to] = [byId(source), byId(target)];
          if (from && to) onConnect(from, to);
        }}
      >
        <Background />
        <Controls showInteractive={false} fitViewOptions={FIT} orientation="horizontal" />
      </ReactFlow>
    </section>
  );
}
