export { buildLibrary as default } from '../build.js';
