// Generating text.
using aotload::Engine;

CASE(a_callback_gets_the_text_and_can_end_it) {
  Engine engine(demo);
  EXPECT(engine.report().at("context") == "256");
  std::string heard;
  auto ended = engine.generate("Once upon a time", greedy(), [&](uint32_t, std::string_view text) {
    return heard += text, true;
  });
  EXPECT(heard == ", a curious fox" && ended.at("text") == heard);
  EXPECT(ended.at("stop_reason") == "length" && ended.at("prompt_tokens") == "5");

  int calls = 0;
  ended = engine.generate("Once upon a time", greedy(), [&](auto, auto) { return ++calls < 2; });
  EXPECT(calls == 2 && ended.at("stop_reason") == "cancelled" && ended.at("text") == ", a");

  ended = engine.generate("Once upon a time", {{"temperature", "0"}, {"stop", "fox"}, {"stop", "named"}});
  EXPECT(ended.at("text") == ", a curious " && ended.at("stop_reason") == "stop");
}

CASE(a_callback_may_throw_and_may_not_use_its_engine) {
  Engine engine(demo);
  REFUSED(INVALID_ARGUMENT, "within its own call",
          engine.generate("Once", greedy(), [&](auto, auto) { return engine.report(), true; }));
  EXPECT(engine.generate("Once upon a time", greedy()).at("text") == ", a curious fox");
}

CASE(a_wrong_request_is_refused) {
  Engine engine(demo);
  REFUSED(INVALID_ARGUMENT, "not UTF-8 at byte 3", engine.generate("caf\xe9"));
  REFUSED(INVALID_ARGUMENT, "temperature", engine.generate("Once", {{"temperature", "-1"}}));
  REFUSED(INVALID_ARGUMENT, "temperature", engine.generate("Once", {{"temperature", "0,5"}}));
  REFUSED(INVALID_ARGUMENT, "256", engine.generate(std::string(3000, 'z')));
  REFUSED(UNSUPPORTED, "", Engine(fixtures + "/artifacts/2.8-strided.so"));
}

CASE(a_chat_goes_through_the_template) {
  Engine engine(demo, {{"chat_template", "chatml"}});
  const auto answer = [&](const std::vector<aotload::Message> &messages) {
    return std::stoi(engine.chat(messages, greedy()).at("prompt_tokens"));
  };
  const int bare = std::stoi(engine.generate("Hello", greedy()).at("prompt_tokens"));
  EXPECT(bare < answer({{"user", "Hello"}}));
  EXPECT(answer({{"user", "Hello"}}) < answer({{"system", "Be brief."}, {"user", "Hello"}}));
}
