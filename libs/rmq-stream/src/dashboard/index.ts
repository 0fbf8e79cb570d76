export { type DashboardOptions, RmqStreamDashboardModule } from './dashboard.module.js';
