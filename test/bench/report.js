// Turns results into Markdown tables and a chart.
const UNITS = { rate: ['', 0], cpu: [' µs', 0], p50: [' ms', 1], p99: [' ms', 1] };

const number = (value, digits) =>
  value.toLocaleString('en', { minimumFractionDigits: digits, maximumFractionDigits: digits });
const shown = (values, metric) => number(values[metric], UNITS[metric][1]) + UNITS[metric][0];

/** One row for each comparison. One with no second contender gives only the figure. */
export function tableOf(results) {
  const rows = results.flatMap(({ title, medians, compare }) =>
    compare
      .filter(([name, against]) => medians[name] && (!against || medians[against]))
      .map(([name, against, metric = 'rate']) => {
        const [own, other] = [medians[name], medians[against]];
        return [
          name === 'defaults' && compare.length === 1
            ? title
            : [title, name].filter(Boolean).join(': '),
          shown(own, metric),
          against ?? '',
          other ? shown(other, metric) : '',
          other ? `**${(own[metric] / other[metric]).toFixed(2)}**` : '',
          own.rate ? `${number(own.cpu, 0)} µs, ${number(own.megabytes, 0)} MB` : '',
        ];
      }),
  );
  return [
    ['Work', 'Ours', 'Against', 'Theirs', 'Ratio', 'Our CPU and memory'],
    ['--', '--:', '--', '--:', '--:', '--:'],
    ...rows,
  ]
    .map((cells) => `| ${cells.join(' | ')} |`)
    .join('\n');
}

/** Bars for one scenario, in groups that share a guarantee and a scale. */
export function chartOf({ title, medians }) {
  const groups = {
    'At least once': [
      'defaults',
      'relay limit',
      'golevelup, tuned',
      'Nest transport, tuned',
      'golevelup, defaults',
    ],
    'With dedup': ['exactly-once, direct', 'exactly-once, staged', 'inbox'],
  };
  const most = Math.max(
    ...Object.values(groups)
      .flat()
      .map((name) => medians[name].rate),
  );
  const text = (x, y, content, style = '') => `<text x="${x}" y="${y}" ${style}>${content}</text>`;
  const parts = [
    text(
      16,
      26,
      `${title} queues: persistent 256-byte JSON messages a second`,
      'font-weight="bold"',
    ),
  ];
  let y = 34;
  for (const [group, names] of Object.entries(groups)) {
    parts.push(text(16, (y += 26), group, 'fill="#57606a" font-style="italic"'));
    for (const name of names) {
      const isOurs = /^(defaults|exactly-once)/.test(name);
      const width = Math.round((400 * medians[name].rate) / most);
      const label = isOurs
        ? `nestjs-rmq-stream, ${name}`
        : name === 'inbox'
          ? 'golevelup with a PostgreSQL inbox'
          : name;
      parts.push(
        text(290, (y += 24), label, 'text-anchor="end"'),
        `<rect x="300" y="${y - 14}" width="${width}" height="18" fill="${isOurs ? '#d4245c' : '#9aa4ae'}"/>`,
        text(306 + width, y, number(medians[name].rate, 0)),
      );
    }
  }
  return `<svg xmlns="http://www.w3.org/2000/svg" width="770" height="${y + 20}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%" height="100%" fill="#fff"/>
${parts.join('\n')}
</svg>
`;
}
