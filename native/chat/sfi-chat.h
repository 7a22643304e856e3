// The C API of libsfi-chat: upstream's chat templates, output parsers, samplers and drafters.
// sfi_gguf/chat/native.py and runtime/speculative.py mirror it.
//
// A request is a JSON object, and so is its answer, which is valid until the thread's next call. An answer may hold
// "warnings", a list of strings. If the call failed it holds "error". Nothing is thrown and nothing is printed.
#pragma once

#include "sfi.h"

#ifdef __cplusplus
extern "C" {
#endif

struct sfi_template; // a model's chat template
struct sfi_format;   // what one reply must look like
struct sfi_writer;   // one reply's sampler and text

// {source} -> {source, system, tools, controls, added}. An empty source stands for the model's own.
SFI_API const char * sfi_template_open(const struct llama_model * model, const char * request,
                                       struct sfi_template ** out);

// {messages, tools, callable, tool_choice, parallel, generic_tools, schema?, thinking, continues, kwargs}
//     -> {parts: [{text, input}], stops, markers, reasoning_start, reasoning_end, call_starts}
// `tools` are shown, and `callable` go into the grammar. `call_starts` are what a call would begin with.
SFI_API const char * sfi_format_chat(const struct sfi_template * chat, const char * request, struct sfi_format ** out);

// {schema?} -> {}
SFI_API const char * sfi_format_raw(const struct llama_model * model, const char * request, struct sfi_format ** out);

// {work, logit_bias: [[token, bias]], grammar?, reasoning_budget?, closing?, temperature?, top_k?, ...} -> {}
// `grammar` takes the place of the format's. `work` limits what a grammar may spend on one token.
// `closing` is the text that is written when the budget is spent. It ends with the tag that ends reasoning.
SFI_API const char * sfi_writer_open(const struct sfi_format * format, const char * request, struct sfi_writer ** out);

// -> {token}, chosen from the context's last logits and accepted.
SFI_API const char * sfi_writer_sample(struct sfi_writer * writer, struct llama_context * ctx);

// {add: [{text, token}], length, cuts: [[start, stop, mark]], mode}
//     -> {ok, text, reasoning, calls: [{id, name, arguments}], end, reasoning_end}
// Appends to the reply and parses its first `length` bytes, with a mark in place of each cut. mode: "growing", "ended"
// or "whole", which also fails if the format wants more. `end` is the byte of the uncut reply after the last text or
// reasoning, and `reasoning_end` after the latter.
SFI_API const char * sfi_writer_parse(struct sfi_writer * writer, const char * request);

// In any order, but before the model.
SFI_API void sfi_template_free(struct sfi_template * chat);
SFI_API void sfi_format_free(struct sfi_format * format);
SFI_API void sfi_writer_free(struct sfi_writer * writer);

// The rest is called for every step, so it takes no JSON. A guesser has a context of its `own`, and `type` is a name of
// llama.cpp's --spec-type. Its positions are those in its own context. What fails returns 0.
struct sfi_guesser;

SFI_API int32_t sfi_shares_vocabulary(const struct llama_model * model, const struct llama_model * drafter);

SFI_API struct sfi_guesser * sfi_guesser_open(struct llama_context * target, struct llama_context * own,
                                              const char * type);

// Puts tokens at `position`, in place of any rows from there on. For a head they are the target's last batch.
SFI_API int32_t sfi_guesser_follow(struct sfi_guesser * guesser, const int32_t * tokens, int32_t n_tokens,
                                   int32_t position);

// Of that batch, the first token and so many after it stay.
SFI_API void sfi_guesser_keep(struct sfi_guesser * guesser, int32_t n_drafted);

// Up to SFI_MAX_STEPS - 1 tokens to follow `token`, which goes at `position`. `goes_on` gets each one's probability.
// `unread` is -1, or for a draft model the token before, if it has not followed that.
SFI_API int32_t sfi_guesser_guess(struct sfi_guesser * guesser, int32_t unread, int32_t token, int32_t position,
                                  int32_t (*goes_on)(float), int32_t * guesses);

// Before both contexts.
SFI_API void sfi_guesser_free(struct sfi_guesser * guesser);

#ifdef __cplusplus
}
#endif
