// Writes the bundle that Python embeds in outputs and widgets. With --check, fails if the committed bundle is stale.
// The bundle is committed so that installing the package needs no Node.
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { build, transform } from "esbuild";

const VIEWER_DIRECTORY = join(import.meta.dirname, "../gpumem_magic/viewer");
const BUNDLE_PATH = join(VIEWER_DIRECTORY, "bundle.min.js");

// The viewer inserts its stylesheet into a shadow root, so CSS is imported as a string.
const cssAsText = {
  name: "css-as-text",
  setup(pluginBuild) {
    pluginBuild.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const { code } = await transform(await readFile(path, "utf8"), { loader: "css", minify: true });
      return { contents: code.trim(), loader: "text" };
    });
  },
};

const { outputFiles } = await build({
  entryPoints: [join(VIEWER_DIRECTORY, "main.js")],
  bundle: true,
  minify: true,
  format: "iife",
  globalName: "gpumemViewer",
  target: "es2022",
  plugins: [cssAsText],
  write: false,
});
const bundle = outputFiles[0].text;

if (!process.argv.includes("--check")) {
  await writeFile(BUNDLE_PATH, bundle);
} else if ((await readFile(BUNDLE_PATH, "utf8")).replaceAll("\r\n", "\n") !== bundle) {
  console.error(`${BUNDLE_PATH} is stale. Run "npm run build" and commit the result.`);
  process.exitCode = 1;
}
