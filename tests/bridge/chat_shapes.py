"""Ways in which applications call chat models. Each takes a model, and gives a graph from question to answer."""

import asyncio
import datetime

from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, dynamic_prompt
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableParallel
from langchain_core.tools import tool
from langgraph.func import task
from pydantic import BaseModel

import kit
from kit.testing import scripted_chat_model
from tests.shapes import chain

RULE = "Repeat the last word of the question, and say nothing else at all."


class Answer(BaseModel):
    answer: str


def system():
    return f"{RULE}\nToday is {datetime.date.today():%d %B %Y}."


def template():
    return ChatPromptTemplate([("system", system()), ("human", "Question: {question}")])


def one_node(answer):
    return chain(("n", lambda state: {"answer": answer(state["question"])}))


def one_async_node(answer):
    async def n(state):
        return {"answer": await answer(state["question"])}

    return chain(n)


def through(agent, read=lambda state: state["messages"][-1].text):
    return one_node(lambda question: read(agent.invoke({"messages": [("user", question)]})))


def with_a_system_message(model):
    return one_node(lambda q: model.invoke([SystemMessage(system()), HumanMessage(q)]).text)


def f_string_of_several_lines(model):
    return one_node(lambda q: model.invoke(f"{system()}\n\nQuestion: {q}").text)


def f_string_of_one_line(model):
    return one_node(lambda q: model.invoke(f"{RULE} Here is the question: {q}").text)


def the_question_alone(model):
    return one_node(lambda q: model.invoke(q).text)


def blocks_and_dicts(model):
    cached = {"role": "system", "content": [{"type": "text", "text": system(), "cache_control": {"type": "ephemeral"}}]}
    return one_node(lambda q: model.invoke([cached, {"role": "user", "content": [{"type": "text", "text": q}]}]).text)


def a_varying_system_message(model):
    return one_node(lambda q: model.invoke([("system", f"{RULE}\nThe question: {q}"), ("user", "Go on.")]).text)


def a_template(model):
    return one_node(lambda q: (template() | model | StrOutputParser()).invoke({"question": q}))


def a_template_awaited(model):
    return one_async_node(lambda q: (template() | model | StrOutputParser()).ainvoke({"question": q}))


def a_chain_as_the_node(model):
    return chain(("n", template() | model | (lambda reply: {"answer": reply.text})))


def built_on_each_call(model):
    return one_node(lambda q: model.model_copy().bind(temperature=0).invoke(template().format(question=q)).text)


def with_retries_and_fallbacks(model):
    broken = scripted_chat_model([ValueError("Refused.")])
    return one_node(
        lambda q: broken.with_retry(stop_after_attempt=1).with_fallbacks([model]).invoke(f"{RULE}\n{q}").text
    )


def batched(model):
    return one_node(lambda q: model.batch([f"{RULE}\n{q}"] * 2)[0].text)


def streamed(model):
    return one_node(lambda q: "".join(chunk.text for chunk in model.stream(template().invoke({"question": q}))))


def streamed_by_a_model_that_cannot(model):
    return streamed(model.model_copy(update={"disable_streaming": True}))


def streamed_async(model):
    async def answer(question):
        return "".join(
            [text async for text in (template() | model | StrOutputParser()).astream({"question": question})]
        )

    return one_async_node(answer)


def in_a_task(model):
    ask = task(lambda q: model.invoke(f"{RULE}\n{q}").text, name="ask")
    return one_node(lambda q: ask(q).result())


def structured(model):
    return one_node(lambda q: (template() | model.with_structured_output(Answer)).invoke({"question": q}).answer)


def structured_with_the_raw_reply(model):
    asker = model.with_structured_output(Answer.model_json_schema(), include_raw=True)
    return one_node(lambda q: asker.invoke(f"{RULE}\n{q}")["parsed"]["answer"])


def an_agent(model):
    return through(create_agent(model, system_prompt=system()))


def an_agent_with_middleware(model):
    prompt = dynamic_prompt(lambda request: system())
    return through(create_agent(model, middleware=[ModelRetryMiddleware(max_retries=0), prompt]))


def an_agent_with_structured_output(model):
    agent = create_agent(model, system_prompt=system(), response_format=ToolStrategy(Answer))
    return through(agent, lambda state: state["structured_response"].answer)


SHAPES = [
    with_a_system_message,
    f_string_of_several_lines,
    f_string_of_one_line,
    the_question_alone,
    blocks_and_dicts,
    a_varying_system_message,
    a_template,
    a_template_awaited,
    a_chain_as_the_node,
    built_on_each_call,
    with_retries_and_fallbacks,
    batched,
    streamed,
    streamed_by_a_model_that_cannot,
    streamed_async,
    in_a_task,
    structured,
    structured_with_the_raw_reply,
    an_agent,
    an_agent_with_middleware,
    an_agent_with_structured_output,
]


def two_lines(model):
    def n(state):
        first = model.invoke(f"FIRST {state['question']}").text
        return {"answer": model.invoke(f"SECOND {first}").text}

    return chain(n)


def two_lines_through_a_helper(model):
    def ask(text):
        return model.invoke(text).text

    def n(state):
        first = ask(f"FIRST {state['question']}")
        return {"answer": ask(f"SECOND {first}")}

    return chain(n)


def prompts():
    return (ChatPromptTemplate([("human", f"{which} {{question}}")]) for which in ("FIRST", "SECOND"))


def two_awaited_chains(model):
    first, second = (prompt | model | StrOutputParser() for prompt in prompts())

    async def n(state):
        topic = await first.ainvoke(state)
        return {"answer": await second.ainvoke({"question": topic})}

    return chain(n)


def two_steps_of_a_chain(model):
    first, second = prompts()
    both = first | model | (lambda reply: {"question": reply.text}) | second | model
    return one_node(lambda question: both.invoke({"question": question}).text)


def two_branches_of_a_chain(model):
    first, second = prompts()
    both = RunnableParallel(a=first | model, b=second | model)
    return one_node(lambda question: both.invoke({"question": question})["b"].text)


def two_gathered_chains(model):
    first, second = (prompt | model | StrOutputParser() for prompt in prompts())

    async def n(state):
        return {"answer": (await asyncio.gather(first.ainvoke(state), second.ainvoke(state)))[1]}

    return chain(n)


def two_agents(model):
    first, second = create_agent(model), create_agent(model)

    async def n(state):
        await first.ainvoke({"messages": [f"FIRST {state['question']}"]})
        await second.ainvoke({"messages": [f"SECOND {state['question']}"]})

    return chain(n)


def two_subagents_behind_tools(model):
    def subagent(name):
        agent = create_agent(model)
        return tool(name, description=name)(
            lambda text: agent.invoke({"messages": [f"{name.upper()} {text}"]}) and "ok"
        )

    calls = [{"name": name, "args": {"text": "word"}} for name in ("first", "second")]
    boss = scripted_chat_model(lambda prompt: "Done." if prompt.tool_results else {"tool_calls": calls})
    return through(create_agent(boss, [kit.tool(subagent("first")), kit.tool(subagent("second"))]))


TIES = [
    two_lines,
    two_lines_through_a_helper,
    two_awaited_chains,
    two_steps_of_a_chain,
    two_branches_of_a_chain,
    two_gathered_chains,
    two_agents,
    two_subagents_behind_tools,
]
