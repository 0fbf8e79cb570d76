import { once } from 'node:events';
import { connect, createServer } from 'node:net';

/** A loopback TCP proxy in front of one of the tests' own servers, to cut, stall and delay. */
export async function startProxy(targetUrl, { delay = 0, oneWay = false } = {}) {
  const target = new URL(targetUrl);
  const links = new Set();
  const proxy = {
    /** While set, new connections are closed at once. */
    refusing: false,
    /** Sees each chunk from a client before it is passed on. */
    onSend: undefined,
    /** The same for the server's chunks. */
    onReceive: undefined,
    links,
    /** Closes both ends. */
    cut() {
      for (const { client, server } of links)
        for (const socket of [client, server]) socket.destroy();
    },
    /** Closes only this end. The other stays open and hears nothing more. */
    halfOpen(end) {
      for (const link of links) {
        link.up = link.down = link.joined = false;
        link[end].destroy();
      }
    },
    /** Drops what flows `up` to the server, `down` from it, or both, without closing anything. */
    stall(...directions) {
      for (const link of links) for (const direction of directions) link[direction] = false;
    },
    /** Buffers traffic in both directions, as a network stall does, until the returned function is called. */
    suspend() {
      const sockets = [...links].flatMap(({ client, server }) => [client, server]);
      sockets.forEach((socket) => socket.pause());
      return () => sockets.forEach((socket) => socket.resume());
    },
    async stop() {
      proxy.cut();
      await new Promise((resolve) => listener.close(resolve));
    },
  };

  const later = (direction, work) =>
    delay && !(oneWay && direction === 'down') ? setTimeout(work, delay) : work();
  const listener = createServer({ noDelay: true }, (client) => {
    if (proxy.refusing) return client.destroy();
    const server = connect({
      host: target.hostname,
      port: Number(target.port || 5672),
      noDelay: true,
    });
    const link = { client, server, up: true, down: true, joined: true };
    links.add(link);
    for (const [from, to, direction] of [
      [client, server, 'up'],
      [server, client, 'down'],
    ]) {
      from.on('data', (chunk) => {
        (direction === 'up' ? proxy.onSend : proxy.onReceive)?.(chunk, link);
        if (link[direction]) later(direction, () => to.write(chunk));
      });
      from.on('error', () => {});
      from.on('close', () => {
        if (link.joined) later(direction, () => to.end(() => to.destroy()));
        if (to.destroyed) links.delete(link);
      });
    }
  });
  await once(listener.listen(0, '127.0.0.1'), 'listening');
  const url = new URL(targetUrl);
  url.host = `127.0.0.1:${listener.address().port}`;
  return Object.assign(proxy, { url: url.href });
}
