// Queues, handlers and sinks. A sink's queue that a source reads is one box, which joins the stages.
import dagre from '@dagrejs/dagre';
import type { VNode } from 'preact';
import { useMemo } from 'preact/hooks';
import type { Overview } from '../src/core/reports.js';
import { count, links, plural, rate } from './format.js';
import { moodOf, StateBadge } from './parts.js';

type Flow = Pick<Overview, 'sources' | 'sinks'>;

interface Box {
  readonly size: { width: number; height: number };
  readonly draw: (style: Record<string, string>) => VNode;
}

interface Arrow {
  readonly from: string;
  readonly to: string;
  readonly perSecond: number;
}

interface Point {
  x: number;
  y: number;
}

const LABEL = { width: 40, height: 14 };

/** Wide enough for a name of usual length, in bold. */
function widthFor(name: string, least: number): number {
  return Math.min(Math.max(least, 8.2 * name.length + 26), 240);
}

function place(name: string, note: string, trouble: readonly string[] = []): Box {
  return {
    size: { width: widthFor(name, 104), height: 46 },
    draw: (style) => (
      <div
        class={`box place ${trouble.length > 0 ? 'bad' : ''}`}
        style={style}
        title={[name, ...trouble].join('\n')}
      >
        <strong>{name}</strong>
        <small>{trouble.length > 0 ? 'cannot deliver' : note}</small>
      </div>
    ),
  };
}

function stage(source: Flow['sources'][number]): Box {
  const { name, handlers, reasons, deadLetters, inFlight } = source;
  return {
    size: { width: widthFor(handlers.join(', '), 176), height: 70 },
    draw: (style) => (
      <a
        class={`box stage ${moodOf(source)}`}
        style={style}
        href={links.source(name)}
        title={[...handlers, ...reasons].join('\n')}
      >
        <strong>{handlers.join(', ') || name}</strong>
        <span>
          <StateBadge of={source} />
          {deadLetters ? (
            <small class="alarm">{plural(deadLetters, 'letter')}</small>
          ) : (
            <small>{count(inFlight)} in flight</small>
          )}
        </span>
      </a>
    ),
  };
}

function shapeOf({ sources, sinks }: Flow): { boxes: Map<string, Box>; arrows: Arrow[] } {
  const [boxes, arrows] = [new Map<string, Box>(), [] as Arrow[]];
  const waiting = (backlog: number | undefined): string =>
    backlog === undefined ? 'backlog unknown' : `${count(backlog)} waiting`;
  for (const source of sources) {
    const [from, to] = [JSON.stringify([source.connection, source.queue]), `source ${source.name}`];
    boxes
      .set(from, place(source.queue, waiting(source.backlog ?? source.streamLag)))
      .set(to, stage(source));
    arrows.push({ from, to, perSecond: source.rates.received });
  }
  for (const source of sources) {
    for (const { name, connection, queue, exchange, backlog, reasons } of sinks.filter((it) =>
      source.sinks.includes(it.name),
    )) {
      const to = JSON.stringify([connection, queue ?? [exchange]]);
      if (!boxes.has(to) || reasons.length > 0)
        boxes.set(to, place(queue ?? exchange!, queue ? waiting(backlog) : 'exchange', reasons));
      arrows.push({ from: `source ${source.name}`, to, perSecond: source.emitted[name] ?? 0 });
    }
  }
  return { boxes, arrows };
}

function layOut(
  boxes: ReadonlyMap<string, Box>,
  arrows: readonly Arrow[],
): {
  width: number;
  height: number;
  centres: Map<string, Point>;
  routes: (Point & { points: Point[] })[];
} {
  const graph = new dagre.graphlib.Graph({ multigraph: true }).setGraph({
    rankdir: 'LR',
    nodesep: 18,
    ranksep: 16,
    marginx: 4,
    marginy: 12,
  });
  for (const [id, { size }] of boxes) graph.setNode(id, { ...size });
  arrows.forEach(({ from, to }, at) =>
    graph.setEdge(from, to, { ...LABEL, labelpos: 'c' }, String(at)),
  );
  dagre.layout(graph);
  return {
    ...(graph.graph() as { width: number; height: number }),
    centres: new Map([...boxes.keys()].map((id) => [id, graph.node(id) as Point])),
    routes: arrows.map(
      ({ from, to }, at) => graph.edge(from, to, String(at)) as Point & { points: Point[] },
    ),
  };
}

/** From the side of one box to the side of the next, through the points that keep it clear of others. */
function curve(start: Point, between: readonly Point[], end: Point): string {
  const all = [start, ...between, end];
  const bends = all
    .slice(1)
    .map(
      ({ x, y }, at) =>
        `C${(all[at]!.x + x) / 2},${all[at]!.y} ${(all[at]!.x + x) / 2},${y} ${x},${y}`,
    );
  return `M${start.x},${start.y} ${bends.join(' ')}`;
}

export function Graph(flow: Flow): VNode {
  const { boxes, arrows } = shapeOf(flow);
  const { width, height, centres, routes } = useMemo(
    () => layOut(boxes, arrows),
    [JSON.stringify(arrows.map(({ from, to }) => [from, to]))],
  );
  const side = (id: string, towards: Point): Point => {
    const { x, y } = centres.get(id)!;
    return { x: x + (Math.sign(towards.x - x) * boxes.get(id)!.size.width) / 2, y };
  };
  return (
    <div
      class="scroll graph"
      tabIndex={0}
      role="group"
      aria-label="Graph of queues, handlers and sinks"
    >
      <div style={{ width: `${width}px`, height: `${height}px` }}>
        <svg width={width} height={height} aria-hidden="true">
          <marker
            id="tip"
            viewBox="0 0 8 8"
            refX="8"
            refY="4"
            markerWidth="7"
            markerHeight="7"
            markerUnits="userSpaceOnUse"
            orient="auto"
          >
            <path d="M0,0 8,4 0,8z" />
          </marker>
          {arrows.map(({ from, to, perSecond }, at) => {
            const { points } = routes[at]!;
            const [start, end] = [side(from, points[1]!), side(to, points.at(-2)!)];
            // Neighbours need no way round anything. A label near the start stays clear of arrows that cross.
            const isDirect = points.length === 3;
            const isShared = arrows.some((it, other) => other !== at && it.from === from);
            const { x, y } = isDirect
              ? {
                  x: (start.x + end.x) / 2,
                  y: start.y + (end.y - start.y) * (isShared ? 0.3 : 0.5),
                }
              : routes[at]!;
            return (
              <g key={at} class={perSecond > 0 ? 'flowing' : ''}>
                <path
                  d={curve(start, isDirect ? [] : points.slice(1, -1), end)}
                  marker-end="url(#tip)"
                />
                <text x={x} y={y - 6}>
                  {rate(perSecond)}
                </text>
              </g>
            );
          })}
        </svg>
        {[...boxes].map(([id, { size, draw }]) => {
          const { x, y } = centres.get(id)!;
          return draw({
            left: `${x - size.width / 2}px`,
            top: `${y - size.height / 2}px`,
            width: `${size.width}px`,
            height: `${size.height}px`,
          });
        })}
      </div>
    </div>
  );
}
