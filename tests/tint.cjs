// Reads {pipelines, kernels: [{label, code}]} as JSON from stdin, and prints the errors that Dawn finds as JSON.
// The null adapter has WebGPU's floor limits, so only kernels made for those can become pipelines.
const { readFileSync } = require("node:fs");
const { pathToFileURL } = require("node:url");

async function main() {
  const { pipelines, kernels } = JSON.parse(readFileSync(0, "utf8"));
  const { create } = await import(pathToFileURL(require.resolve("webgpu")));
  // Dawn stops if this object is collected.
  globalThis.gpu = create(["backend=null"]);
  const adapter = await globalThis.gpu.requestAdapter();
  const device = await adapter.requestDevice({ requiredFeatures: pipelines ? [] : ["shader-f16", "subgroups"] });
  const errors = [];
  for (const { label, code } of kernels) {
    device.pushErrorScope("validation");
    const module = device.createShaderModule({ code });
    if (pipelines) device.createComputePipeline({ layout: "auto", compute: { module, entryPoint: "main" } });
    const error = await device.popErrorScope();
    if (error) errors.push(`${label}: ${error.message}`);
  }
  process.stdout.write(JSON.stringify(errors), () => process.exit());
}

main();
