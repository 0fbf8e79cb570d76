import type { IncomingMessage, ServerResponse } from 'node:http';
import {
  type CanActivate,
  Controller,
  type DynamicModule,
  Get,
  Inject,
  Module,
  type ModuleMetadata,
  Post,
  Req,
  Res,
  type Type,
  UseGuards,
  VERSION_NEUTRAL,
} from '@nestjs/common';
import { z } from 'zod';
import { AppAdmin } from '../admin/app-admin.js';
import { section, validate } from '../options/validate.js';
import { Runtime } from '../runtime/runtime.js';
import { DashboardApi } from './api.js';
import { sendPage, serve } from './http.js';

export interface DashboardOptions {
  /** Under the app's global prefix. Default: `streams`. */
  path?: string;
  /** They run before every route, as do the app's global guards. */
  guards?: (CanActivate | Type<CanActivate>)[];
  /** Stands in place of `guards`: anyone who can reach the app may read its messages and state. */
  openToAnyone?: boolean;
  /** Refuses pausing, resuming, replaying and discarding. */
  readOnly?: boolean;
  /** The modules that provide what the guards inject. */
  imports?: ModuleMetadata['imports'];
}

const optionsSchema = section({
  path: z.string().default('streams'),
  guards: z
    .array(z.custom<CanActivate | Type<CanActivate>>((it) => Object(it) === it, 'expected a guard'))
    .default([]),
  openToAnyone: z.boolean().default(false),
  readOnly: z.boolean().default(false),
  imports: z.array(z.any()).default([]),
}).refine(
  (it) => it.guards.length > 0 !== it.openToAnyone,
  'expected "guards", since the page shows messages and can delete them. To do without, set openToAnyone: true in their place',
);

/** Express gives Node's own objects, and Fastify has them under `raw`. */
type Wrapped<Raw> = Raw & { readonly raw?: Raw };
type Request = Wrapped<IncomingMessage> & { readonly body?: unknown };
type Response = Wrapped<ServerResponse> & { hijack?(): unknown };

function rawOf(response: Response): ServerResponse {
  response.hijack?.();
  return response.raw ?? response;
}

@Module({})
export class RmqStreamDashboardModule {
  /** Serves the page at `path`. Import it beside `RmqStreamModule.forRoot()`. */
  static forRoot(options: DashboardOptions): DynamicModule {
    const { path, guards, readOnly, imports } = validate(
      optionsSchema,
      options,
      'RmqStreamDashboardModule',
    );

    @Controller({ path, version: VERSION_NEUTRAL })
    @UseGuards(...guards)
    class RmqStreamDashboardController {
      private readonly api: DashboardApi;

      constructor(@Inject(Runtime) runtime: Runtime, @Inject(AppAdmin) admin: AppAdmin) {
        this.api = new DashboardApi(runtime, admin, readOnly);
      }

      @Get()
      page(@Res() response: Response): Promise<void> {
        return sendPage(rawOf(response));
      }

      @Post()
      call(@Req() request: Request, @Res() response: Response): Promise<void> {
        return serve(request.raw ?? request, request.body, rawOf(response), (call, watch) =>
          this.api.run(call, watch),
        );
      }
    }

    return {
      module: RmqStreamDashboardModule,
      imports: imports as ModuleMetadata['imports'],
      controllers: [RmqStreamDashboardController],
    };
  }
}
