// Runs the trace processor of Perfetto's web UI, whose folder is the argument. Requests come on
// standard input and replies go to standard output. It gets what it would find in a web worker.
const fs = require("fs");
const vm = require("vm");

process.chdir(process.argv[2]);
class XMLHttpRequest {
  open(method, file) { this.response = fs.readFileSync(file); }
  send() {}
}
const worker = {
  XMLHttpRequest, TextDecoder, URL, performance, setTimeout, crypto: globalThis.crypto,
  console: new console.Console(process.stderr), location: { href: "file:///" },
  WorkerGlobalScope: class {}, requests: fs.readFileSync(0),
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync("engine_bundle.js", "utf8"), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.onmessage({ data: port });
setTimeout(() => port.onmessage({ data: vm.runInContext("new Uint8Array(requests)", worker) }));
