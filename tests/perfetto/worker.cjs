// Pipes an RPC stream through Perfetto's engine: node worker.cjs ENGINE_BUNDLE < requests > replies
// The bundle is built to run as a web worker, so it gets a context that looks like one.
"use strict";

const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const bundle = path.resolve(process.argv[2]);

// Node's default report would quote the failing source line, which is the whole minified bundle.
process.on("uncaughtException", (error) => {
  console.error(String(error));
  process.exit(1);
});

// The bundle loads its .wasm file with one synchronous request.
class XMLHttpRequest {
  open(_method, url) {
    this.file = path.join(path.dirname(bundle), path.basename(url));
  }
  send() {
    this.status = 200;
    this.response = new Uint8Array(fs.readFileSync(this.file)).buffer;
  }
}

const worker = {
  WorkerGlobalScope: class {},
  location: { href: "file:///engine_bundle.js" },
  console: new console.Console(process.stderr), // stdout carries the replies
  XMLHttpRequest,
  Uint8Array, // shared, because the bundle checks messages with instanceof
  TextDecoder,
  crypto: require("node:crypto").webcrypto,
  performance,
  setTimeout,
  clearTimeout,
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync(bundle, "utf8"), worker, { filename: bundle });

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.onmessage({ data: port });
// The engine finishes starting in a promise callback, which runs before the first chunk arrives.
process.stdin.on("data", (data) => port.onmessage({ data }));
