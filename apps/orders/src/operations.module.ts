import { Module } from '@nestjs/common';
import { TerminusModule } from '@nestjs/terminus';
import { metrics } from '@opentelemetry/api';
import { PrometheusExporter } from '@opentelemetry/exporter-prometheus';
import { MeterProvider } from '@opentelemetry/sdk-metrics';
import { OperationsController } from './operations.controller.js';

@Module({
  imports: [TerminusModule],
  controllers: [OperationsController],
  providers: [
    {
      provide: PrometheusExporter,
      // Providers are built before the streams start, which is when they look for an SDK.
      useFactory() {
        const exporter = new PrometheusExporter({ preventServerStart: true });
        metrics.setGlobalMeterProvider(new MeterProvider({ readers: [exporter] }));
        return exporter;
      },
    },
  ],
})
export class OperationsModule {}
