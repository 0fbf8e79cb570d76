import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';

/** Makes a CA, a certificate for 127.0.0.1, and one for the user `guest`, in a folder. */
export function makeCertificates(folder) {
  const path = (name) => join(folder, name);
  const issue = (name, subject, ...more) =>
    execFileSync(
      'openssl',
      [
        'req',
        '-x509',
        '-newkey',
        'rsa:2048',
        '-nodes',
        '-days',
        '2',
        '-subj',
        `/CN=${subject}`,
        '-keyout',
        path(`${name}.key`),
        '-out',
        path(`${name}.pem`),
        ...more,
      ],
      { stdio: 'pipe' },
    );
  const signed = [
    '-CA',
    path('ca.pem'),
    '-CAkey',
    path('ca.key'),
    '-addext',
    'basicConstraints=CA:FALSE',
  ];
  issue('ca', 'Test CA');
  issue('server', 'broker', ...signed, '-addext', 'subjectAltName=IP:127.0.0.1');
  issue('client', 'guest', ...signed);
  return { path, read: (name) => readFileSync(path(name)) };
}
