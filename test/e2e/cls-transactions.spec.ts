// Jest cannot load @nestjs-cls/transactional beside Nest 12, so the app runs in a process of its own.
import { join } from 'node:path';
import { rows, url, useAccounts } from '../support/accounts.js';
import { numbered, useBroker } from '../support/app.js';
import { finished } from '../support/cli.js';
import { Child } from '../support/process.js';
import { ROOT } from '../support/programs.js';

const t = useBroker();
useAccounts();

async function runApp(variant) {
  await t.feed(numbered(4));
  const args = [join(ROOT, 'test/e2e/cls-app.js'), t.url, t.in, url, variant];
  return finished(new Child(process.execPath, args, {}));
}

test.each(['no enhancer', 'ClsInterceptor', 'ClsGuard'])(
  'with %s, each message has its own context, and a failed or timed-out attempt writes nothing',
  async (variant) => {
    expect([await runApp(variant), await rows()]).toEqual([{ code: 0, output: '' }, [0, 2, 3]]);
  },
);

test("a store that does not use the services' client fails the start", async () => {
  expect(await runApp('own pool')).toEqual({
    code: 1,
    output: expect.stringContaining('would write outside the checkpoint'),
  });
});
