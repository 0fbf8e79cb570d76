import { render, type VNode } from 'preact';
import { useEffect, useRef, useState } from 'preact/hooks';
import 'uplot/dist/uPlot.min.css';
import { links } from './format.js';
import { LettersScreen } from './letters.js';
import { OverviewScreen } from './overview.js';
import { SourceScreen } from './source.js';
import './style.css';

function routeOf(hash: string): { source?: string; isLetters: boolean } {
  const [, name, letters] = /^#\/sources\/((?:[^/%]|%[\da-f]{2})+)(\/letters)?$/i.exec(hash) ?? [];
  return { source: name && decodeURIComponent(name), isLetters: !!letters };
}

function App(): VNode {
  const [hash, setHash] = useState(location.hash);
  const { source, isLetters } = routeOf(hash);
  const main = useRef<HTMLElement>(null);
  useEffect(
    () =>
      addEventListener(
        'hashchange',
        () => (setHash(location.hash), main.current!.focus(), scrollTo(0, 0)),
      ),
    [],
  );
  useEffect(
    () =>
      void (document.title = [isLetters && 'Dead letters', source, 'Streams']
        .filter(Boolean)
        .join(' · ')),
    [hash],
  );
  return (
    <>
      <nav aria-label="Breadcrumb">
        <a class="brand" href="#/">
          Streams
        </a>
        {source && (
          <a href={links.source(source)} aria-current={isLetters ? undefined : 'page'}>
            {source}
          </a>
        )}
        {isLetters && (
          <a href={hash} aria-current="page">
            Dead letters
          </a>
        )}
      </nav>
      <main ref={main} tabIndex={-1}>
        {source === undefined ? (
          <OverviewScreen />
        ) : isLetters ? (
          <LettersScreen key={source} source={source} />
        ) : (
          <SourceScreen key={source} source={source} />
        )}
      </main>
    </>
  );
}

render(<App />, document.body);
