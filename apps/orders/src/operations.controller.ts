import type { IncomingMessage, ServerResponse } from 'node:http';
import { Controller, Get, Req, Res } from '@nestjs/common';
import { HealthCheck, type HealthCheckResult, HealthCheckService } from '@nestjs/terminus';
import { PrometheusExporter } from '@opentelemetry/exporter-prometheus';
import { CheckpointService, RmqStreamHealthIndicator, type SourceStatus } from 'nestjs-rmq-stream';

@Controller()
export class OperationsController {
  constructor(
    private readonly health: HealthCheckService,
    private readonly streams: RmqStreamHealthIndicator,
    private readonly checkpoints: CheckpointService,
    private readonly prometheus: PrometheusExporter,
  ) {}

  @Get('health')
  @HealthCheck()
  check(): Promise<HealthCheckResult> {
    return this.health.check([() => this.streams.check()]);
  }

  @Get('status')
  status(): Promise<Record<string, SourceStatus>> {
    return this.checkpoints.status();
  }

  @Get('metrics')
  metrics(@Req() request: IncomingMessage, @Res() response: ServerResponse): void {
    this.prometheus.getMetricsRequestHandler(request, response);
  }
}
