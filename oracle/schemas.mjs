// Prints typical schemas as zod 4 and zod 3 write them, each with a value that zod accepts. make_schemas.py runs it.

import { z as z4 } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const contact = {
  email: "a.b+c@example.org",
  id: "0b0e3f6c-5d1a-4c7e-9f2b-8a6d4e1c3b57",
  seen: "2024-02-29T09:30:00Z",
  site: "https://example.org/",
  age: 9007199254740991,
  handle: "a_b-1",
};
const edit = {
  path: "src/a b.rs",
  edits: [{ newText: "if a < b {\n\t\"é\"\n}", oldText: "" }],
  action: { lines: 3, type: "move" },
  env: { PATH: "/bin" },
  dryRun: null,
};
const trip = { to: { city: "Besançon", zip: "25000" }, from: { zip: "75001", city: "Paris" }, seats: [2, "window"] };

function models(z) {
  const address = z.object({ city: z.string().min(1).max(40), zip: z.string().regex(/^\d{5}$/) });
  return {
    contact: [
      z.object({
        email: z.string().email(),
        id: z.string().uuid(),
        seen: z.string().datetime(),
        site: z.string().url().optional(),
        age: z.number().int().nonnegative(),
        handle: z.string().regex(/^[\w-]{3,16}$/).startsWith("a"),
      }),
      contact,
    ],
    edit: [
      z.object({
        path: z.string().describe("The file to change"),
        edits: z.array(z.object({ oldText: z.string(), newText: z.string() })).min(1),
        action: z.discriminatedUnion("type", [
          z.object({ type: z.literal("move"), lines: z.number().int().min(-10).max(10) }),
          z.object({ type: z.literal("copy"), target: z.enum(["above", "below"]) }),
        ]),
        env: z.record(z.string(), z.string()).optional(),
        dryRun: z.boolean().nullable().default(false),
      }),
      edit,
    ],
    // zod 3 writes the second address as a reference to the first.
    trip: [z.object({ from: address, to: address, seats: z.tuple([z.number().positive(), z.string()]) }), trip],
  };
}

const cases = {};
for (const [version, z, convert] of [[4, z4, z4.toJSONSchema], [3, z3, zodToJsonSchema]]) {
  for (const [name, [model, value]] of Object.entries(models(z))) {
    model.parse(value);
    cases[`zod ${version} ${name}`] = { schema: convert(model), value };
  }
}
console.log(JSON.stringify(cases));
