// Makes the dashboard one HTML file, with its script, its styles and the licences of what they include.
import { hash } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { build } from 'esbuild';

function licencesOf(inputs) {
  const folders = new Set(
    inputs.flatMap((path) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? []),
  );
  return [...folders].map((folder) => {
    const file = readdirSync(folder).find((name) => /^licen[cs]e/i.test(name));
    return `${folder.split('node_modules/').at(-1)}\n\n${readFileSync(`${folder}/${file}`, 'utf8')}`;
  });
}

export async function buildPage() {
  const { outputFiles, metafile } = await build({
    entryPoints: [fileURLToPath(new URL('main.tsx', import.meta.url))],
    ...{ bundle: true, minify: true, format: 'esm', target: 'es2022', legalComments: 'none' },
    ...{ outdir: 'page', write: false, metafile: true },
  });
  const [script, style] = ['.js', '.css'].map(
    (end) => outputFiles.find(({ path }) => path.endsWith(end)).text,
  );
  const allowed = (text) => `'sha256-${hash('sha256', text, 'base64')}'`;
  return {
    contentSecurityPolicy: `default-src 'none'; script-src ${allowed(script)}; style-src ${allowed(style)}; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'`,
    html: `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Streams</title>
<link rel="icon" href="data:,">
<style>${style}</style>
<body><noscript>This page needs JavaScript.</noscript><script type="module">${script}</script></body>
</html>
<!--
${licencesOf(Object.keys(metafile.inputs)).join('\n')}
-->
`,
  };
}
