import { chromium } from 'playwright-core';
import { chromiumProgram } from './programs.js';

export function launchBrowser() {
  return chromium.launch({
    executablePath: chromiumProgram(),
    args: ['--disable-gpu', '--disable-quic'],
  });
}
