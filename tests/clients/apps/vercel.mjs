// A tool loop in the Vercel AI SDK. Usage: vercel.mjs chat|responses|messages
import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const anthropic = createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` });
const providers = { chat: openai.chat, responses: openai.responses, messages: anthropic };

const agent = {
  model: providers[process.argv[2]]("sim"),
  instructions: "Be brief. ".repeat(200),
  tools: {
    get_weather: tool({
      description: "Today's weather in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: async ({ city }) => `Rain in ${city}`,
    }),
  },
  stopWhen: stepCountIs(10),
};

// In Responses, the second question refers to the first answer by its stored id.
const messages = [];
let cached = 0;
for (const content of ["What is the weather like?", "Are you sure?"]) {
  messages.push({ role: "user", content });
  const result = streamText({ ...agent, messages });
  console.log(await result.text);
  messages.push(...(await result.responseMessages));
  cached += (await result.totalUsage).inputTokenDetails.cacheReadTokens;
}
console.log(`cached: ${cached}`);
