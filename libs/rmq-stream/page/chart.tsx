import type { VNode } from 'preact';
import { useEffect, useRef } from 'preact/hooks';
import uPlot from 'uplot';
import type { Rates } from '../src/core/reports.js';
import { brief, rate } from './format.js';

const HEIGHT = 170;
const LEAST_SECONDS = 60;

/** `colour` names a CSS variable. */
export type Lines = readonly {
  readonly of: keyof Rates;
  readonly label: string;
  readonly colour: string;
}[];

export function Chart({ history, lines }: { history: readonly Rates[]; lines: Lines }): VNode {
  const frame = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | undefined>(undefined);
  useEffect(() => {
    const element = frame.current!;
    const colour = (name: string) => (): string => getComputedStyle(element).getPropertyValue(name);
    const axis = {
      stroke: colour('--muted'),
      grid: { stroke: colour('--line'), width: 1 },
      ticks: { show: false },
    };
    const options: uPlot.Options = {
      width: element.clientWidth,
      height: HEIGHT,
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: { time: false, range: (_, least) => [Math.min(least ?? 0, -LEAST_SECONDS), 0] },
        y: { range: (_, __, most) => [0, Math.max(1.1 * (most ?? 0), 1)] },
      },
      axes: [
        { ...axis, size: 30, values: (_, all) => all.map((it) => (it ? `${it} s` : 'now')) },
        { ...axis, size: 46, values: (_, all) => all.map(brief) },
      ],
      series: [
        { class: 'hidden' },
        ...lines.map(({ label, colour: name }, at): uPlot.Series => ({
          label,
          stroke: colour(name),
          width: 2,
          dash: at > 0 ? [6, 4] : undefined,
          points: { show: false },
          value: (self, value) => rate(value ?? self.data[at + 1]?.[self.data[0].length - 1] ?? 0),
        })),
      ],
    };
    const chart = (plot.current = new uPlot(options, undefined, element));
    const watcher = new ResizeObserver(() =>
      chart.setSize({ width: element.clientWidth, height: HEIGHT }),
    );
    watcher.observe(element);
    return () => (watcher.disconnect(), chart.destroy());
  }, []);
  useEffect(
    () =>
      plot.current!.setData([
        history.map((_, at) => at + 1 - history.length),
        ...lines.map(({ of }) => history.map((it) => it[of])),
      ]),
    [history],
  );
  return <div class="chart" ref={frame} />;
}
