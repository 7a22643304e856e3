// The checks of check_clients.py that need Node. Each streams a tool call, answers it, and prints the reply.
const [name, url] = process.argv.slice(1);

const question = { role: "user", content: "What is the temperature in Oslo?" };
const tool = { name: "temperature", description: "The temperature in a city" };
const schema = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const temperature = ({ city }) => `It is 17 degrees Celsius in ${city}.`;

const checks = {
  async openai_node() {
    const { default: OpenAI } = await import("openai");
    const { responses } = new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused" });
    const tools = [{ type: "function", ...tool, parameters: schema }];
    const ask = (input) => responses.stream({ model: "local", input, tools }).finalResponse();
    const call = (await ask([question])).output.at(-1);
    const output = temperature(JSON.parse(call.arguments));
    const reply = await ask([question, call, { type: "function_call_output", call_id: call.call_id, output }]);
    return reply.output.at(-1).content[0].text;
  },

  async anthropic_node() {
    const { default: Anthropic } = await import("@anthropic-ai/sdk");
    const client = new Anthropic({ baseURL: url, apiKey: "unused" });
    const same = { model: "local", max_tokens: 200, tools: [{ ...tool, input_schema: schema }] };
    const ask = (messages) => client.messages.stream({ ...same, messages }).finalMessage();
    const { content } = await ask([question]);
    const result = { type: "tool_result", tool_use_id: content.at(-1).id, content: temperature(content.at(-1).input) };
    const reply = await ask([question, { role: "assistant", content }, { role: "user", content: [result] }]);
    return reply.content[0].text;
  },
};

try {
  console.log(await checks[name]());
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
