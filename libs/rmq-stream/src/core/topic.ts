/** Whether one routing key could match both topic patterns. A plain key is a pattern too. */
export function topicsOverlap(left: string, right: string): boolean {
  return walk(words(left), words(right), true);
}

export function topicMatcher(pattern: string): (routingKey: string) => boolean {
  const parts = words(pattern);
  if (!parts.includes('*') && !parts.includes('#')) return (key) => key === pattern;
  return (key) => walk(parts, words(key), false);
}

function words(text: string): string[] {
  return text === '' ? [] : text.split('.');
}

/** `row[j]` says whether the words of `left` so far can line up with the first j of `right`. */
function walk(left: string[], right: string[], rightIsPattern: boolean): boolean {
  const isRight = (j: number, wildcard: string): boolean => rightIsPattern && right[j] === wildcard;
  let above: boolean[] = [];
  for (let i = 0; i <= left.length; i++) {
    const row: boolean[] = [];
    for (let j = 0; j <= right.length; j++) {
      const word = left[i - 1];
      const sameWord = word === '*' || isRight(j - 1, '*') || word === right[j - 1];
      row[j] =
        (i === 0 && j === 0) ||
        (above[j - 1] === true && sameWord) ||
        (above[j] === true && (word === '#' || isRight(j, '#'))) ||
        (row[j - 1] === true && (left[i] === '#' || isRight(j - 1, '#')));
    }
    above = row;
  }
  return above[right.length] === true;
}
