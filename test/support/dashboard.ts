import { NestFactory } from '@nestjs/core';
import { ExpressAdapter } from '@nestjs/platform-express';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { RmqStreamModule } from 'nestjs-rmq-stream';
import { RmqStreamDashboardModule } from 'nestjs-rmq-stream/dashboard';

export const PLATFORMS = { Express: ExpressAdapter, Fastify: FastifyAdapter };

/** Starts an app that serves the page on loopback, under a global prefix and with CORS wide open. */
export async function startDashboard(
  t,
  providers,
  { platform = 'Express', dashboard = { openToAnyone: true }, ...options }: any = {},
) {
  const imports = [
    RmqStreamModule.forRoot(t.options(options)),
    RmqStreamDashboardModule.forRoot({ path: 'ops/streams', ...dashboard }),
  ];
  const app = await t.boot({ imports, providers: [providers].flat() }, async (module, settings) => {
    const nest = await NestFactory.create(module, new PLATFORMS[platform](), {
      ...settings,
      forceCloseConnections: true,
    });
    nest.setGlobalPrefix('api').enableCors({ origin: true, credentials: true });
    return nest;
  });
  await app.nest.listen(0, '127.0.0.1');
  const url = `${await app.nest.getUrl()}/api/ops/streams`;
  const call = async (body, headers = {}) => {
    const response = await fetch(url, {
      method: 'POST',
      headers: { 'x-rmq-stream': '1', ...headers },
      body: JSON.stringify(body),
    });
    const text = await response.text();
    return { status: response.status, text, ...JSON.parse(text.trim().split('\n').at(-1)) };
  };
  return { ...app, url, call };
}
