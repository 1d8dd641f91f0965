"""The dashboard does not mislead: in its numbers, in the score that stands for a run, or about how fresh a page is."""

import json
import re
from contextlib import contextmanager
from dataclasses import replace

import folders
import pytest
from browsers import signed_in_page
from chat_servers import Recorder
from playwright.sync_api import expect
from processes import RollyardServer
from stored_runs import episode, write_run

from rollyard import Client, Environment, evaluate
from rollyard.cli.app import run as run_command
from rollyard.control.run_index import set_state
from rollyard.records import Group, Missing, RewardValue
from rollyard.rl.evaluation import report_of
from rollyard.rl.turn_advantages import with_turn_advantages
from rollyard.sft.method import HELD_OUT

pytestmark = pytest.mark.slow

ONE_STEP = [[[episode(0, 0), episode(0, 1)]]]
CONTRAST = """element => {
  const canvas = document.createElement("canvas").getContext("2d");
  const luminance = colour => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(v => v / 255)
      .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const style = getComputedStyle(element);
  const ratio = luminance(style.color) / luminance(style.backgroundColor);
  return Math.max(ratio, 1 / ratio);
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with RollyardServer(tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture
def page(site, browser, monkeypatch):
    """A signed-in page. The test itself works in the server's home."""
    monkeypatch.setenv("ROLLYARD_HOME", str(site.home))
    with signed_in_page(browser, site) as page:
        yield page


def visit(page, path):
    page.goto(re.match(r"http://[^/]+", page.url)[0] + path)
    return page.locator("main")


def refresh(page):
    """Have the page fetch itself now, as it does when its tab is shown."""
    page.evaluate("refresh()")


@contextmanager
def live_run(name, **options):
    """A run that is alive for as long as the block lasts."""
    folder = write_run(name, state="stopped", **options)
    with folder.claim():
        folder.begin()
        set_state(folder.id, "running")
        yield folder
        folder.end("stopped", None)


# Which score stands for a run


def test_runs_on_two_environments_have_a_named_figure_for_each(page):
    envs = [{"id": "default/easy@1"}, {"id": "default/hard@1"}]
    for name, easy, hard in (("narrow", 10, 0), ("broad", 9, 8)):
        evals = [(1, env, [1] * wins + [0] * (10 - wins)) for env, wins in (("easy", easy), ("hard", hard))]
        write_run(name, steps=ONE_STEP, evals=evals, env=envs)
    visit(page, "/")
    expect(page.get_by_role("row", name="narrow")).to_contain_text(re.compile(r"easy\s+1\s+hard\s+0\s"))
    for name in ("narrow", "broad"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("row", name="on easy").get_by_role("cell")).to_have_text(["1", "0.9"])
    expect(page.get_by_role("row", name="on hard").get_by_role("cell")).to_have_text(["0", "0.8"])
    expect(page.locator(".verdict")).to_contain_text(
        [re.compile("easy: No clear difference.*evaluate on more tasks"), re.compile("hard: .*is better than narrow")]
    )

    page.get_by_role("link", name="Task by task").last.click()
    expect(page.get_by_role("link", name="B won 8")).to_be_visible()
    page.get_by_role("link", name="task 3").click()
    expect(page.locator("section")).to_contain_text(
        [re.compile("narrow.*Reward 0", re.DOTALL), re.compile("broad.*Reward 1", re.DOTALL)]
    )


def test_the_loss_on_demonstrations_is_not_called_a_reward(page):
    for name, loss in (("loose", 2.0), ("tight", 0.5)):
        folder = write_run(name, env=[], method="sft", sft={"data": "rows.jsonl"})
        folder.update(method="sft", evals=[replace(report_of([], HELD_OUT, step=1), loss=loss)])
    compared = visit(page, "/compare?run=tight&run=loose")
    expect(compared).not_to_contain_text("reward on")
    expect(compared.locator(".warning")).to_have_count(0)
    expect(compared.get_by_role("row", name="Held-out demonstrations")).to_contain_text(re.compile(r"loss\s+0\.5"))


def test_a_score_from_an_earlier_step_says_so(page, capsys):
    write_run("untrained", steps=ONE_STEP * 3, evals=[(0, "sums", [1, 0])], state="stopped")
    write_run("behind", steps=ONE_STEP * 3, evals=[(0, "sums", [0, 0]), (2, "sums", [1, 0])], state="stopped")
    visit(page, "/")
    expect(page.get_by_role("row", name="untrained")).to_contain_text("0.5 before training")
    expect(page.get_by_role("row", name="behind")).to_contain_text("0.5 at step 2")
    expect(visit(page, "/runs/untrained").locator(".figures")).to_contain_text("0.5 before training")
    expect(visit(page, "/compare?run=behind&run=untrained")).to_contain_text("was last evaluated before training")
    run_command(["runs", "list"])
    assert re.search(r"untrained.*0.500 \(before training\)", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"held_out": ["sums"]}, "first evaluation is under way"),
        ({"held_out": ["sums"], "eval": {"base_model": False}, "max_steps": 7}, "comes after step 7"),
        ({"held_out": []}, "has no eval_tasks"),
    ],
)
def test_a_run_with_no_evaluation_gives_the_true_reason(page, options, reason):
    with live_run("unevaluated", **options) as folder:
        expect(visit(page, f"/runs/{folder.id}/held-out")).to_contain_text(reason)
    if options["held_out"]:
        expect(visit(page, f"/runs/{folder.id}/held-out")).to_contain_text("stopped before it had finished")


def test_a_checkpoints_score_is_named(page):
    for name, evals in (("ranked", [(1, "sums", [1, 0])]), ("unranked", [])):
        write_run(name, steps=ONE_STEP, evals=evals).checkpoints.path(1).mkdir(parents=True)
    expect(visit(page, "/runs/ranked/settings").locator("th").nth(1)).to_have_text("Held-out reward")
    expect(visit(page, "/runs/unranked/settings").locator("th").nth(1)).to_have_text("Training reward, of one batch")


# Numbers


def test_close_numbers_are_told_apart_in_tables_and_on_axes(site, page, tmp_path):
    rewards = [100.09, 100.12, 100.1201]
    for name, beta in (("close", 0.9995), ("closer", 0.9999)):
        steps = [[[episode(0, reward), episode(0, reward)]] for reward in rewards]
        write_run(name, steps=steps, optimizer={"betas": (0.9, beta)}, kl_coefficient=beta)
    compared = visit(page, "/compare?run=closer&run=close")
    expect(compared.get_by_role("row", name="kl_coefficient").get_by_role("cell")).to_have_text(["0.9995", "0.9999"])
    ticks = compared.locator("figure").first.locator(".axis.y text").all_text_contents()
    assert len(set(ticks)) == len(ticks) > 2
    assert float(ticks[0]) <= 100.09 < 100.12 <= float(ticks[-1]) < 100.2
    shown = visit(page, "/runs/close/episodes").locator("td:nth-child(3)").all_text_contents()
    assert shown[::2] == ["100.09", "100.12", "100.1201"]

    tune = "command = ['echo', '{\"ms\": {x}}']\nmetrics = ['ms']\n[space]\nx = [0.9995, 0.9999]"
    (tmp_path / "tune.toml").write_text(tune)
    run_command(["tune", str(tmp_path / "tune.toml")])
    [record] = site.home.glob("searches/*/search.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"budget": 9}))  # as if it had been interrupted
    expect(visit(page, "/searches").get_by_role("row").nth(1)).to_contain_text("2 / 9")
    page.get_by_role("link", name="tune.toml").click()
    assert sorted(page.locator("td:nth-child(2)").all_text_contents()) == ["0.9995", "0.9999"]


def test_a_fixed_reward_says_that_it_replaces_the_grades_and_every_failure_is_shown(page):
    reward_values = {"correct": RewardValue(1.0), "style": RewardValue(0.7)}
    failures = {name: RewardValue(Missing(f"raised {name}Error")) for name in ("Key", "Value")}
    group = [
        episode(0, -1, outcome="constraint_failure", constraint="polite", reward_values=reward_values),
        episode(0, -0.5, outcome="turn_limit", reward_values=reward_values),
        episode(0, 1.7, reward_values=reward_values),
        episode(0, 0, outcome="metric_failure", reward_values=failures, error="the first"),
        episode(0, 1),
    ]
    group[3] = replace(group[3], reward=None)
    group[4] = replace(group[4], reply="What the agent returned.")
    write_run("fixed", steps=[[group]])
    broke, limited, summed, failed, agents = visit(page, "/runs/fixed/episodes/step-000001:0").locator("article").all()
    expect(broke).to_contain_text("It broke the constraint polite")
    expect(broke).to_contain_text("-1 is the fixed reward for constraint_failure, and replaces the grades")
    expect(limited).to_contain_text("-0.5 is the fixed reward for turn_limit")
    expect(summed).not_to_contain_text("replaces")
    expect(failed.locator(".error")).to_have_text(["raised KeyError", "raised ValueError"])
    expect(agents.locator(".graded")).to_contain_text("What the agent returned.")


# How fresh a page is


def test_a_page_follows_changes_from_elsewhere_and_keeps_what_was_ticked_and_typed(page):
    folder = write_run("ticked", steps=ONE_STEP, state="stopped")
    visit(page, "/")
    page.get_by_label("Compare ticked").check()
    page.get_by_label("Search").fill("half a wo")
    with live_run("newcomer"):
        expect(page.get_by_role("row", name="newcomer")).to_contain_text("running")
    expect(page.locator("input:checked")).to_have_attribute("value", folder.id)
    expect(page.get_by_label("Search")).to_have_value("half a wo")
    expect(page.get_by_label("Search")).to_be_focused()

    visit(page, "/runs/ticked/episodes")
    with folder.claim():
        folder.begin()
        refresh(page)
        expect(page.locator("h1")).to_contain_text("running")
        folder.end("stopped", None)
    Client().delete_run("ticked")
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text(re.compile('out of date.*There is no run "ticked"'))


def test_a_page_says_when_the_server_is_down_and_when_it_is_back(page):
    visit(page, "/environments")
    page.context.set_offline(True)
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("out of date.*The server does not answer"))
    page.context.set_offline(False)
    refresh(page)
    expect(page.get_by_role("alert")).to_be_hidden()
    page.context.clear_cookies()
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("signed out")


def test_a_live_log_follows_its_end_and_keeps_the_readers_place(page):
    def add_lines(numbers):
        for number in numbers:
            folder.add_to_log(f"line {number}.")

    with live_run("talkative") as folder:
        add_lines(range(600))
        log = visit(page, "/runs/talkative/log").get_by_role("log")
        expect(log.get_by_text("line 599.")).to_be_in_viewport()
        page.get_by_label("Lines that contain").fill("unfinished")
        add_lines(range(600, 700))
        refresh(page)
        expect(log.get_by_text("line 699.")).to_be_in_viewport()

        being_read = log.get_by_text("line 120.")
        being_read.scroll_into_view_if_needed()
        place = being_read.bounding_box()
        add_lines(range(700, 800))
        refresh(page)
        expect(log).to_contain_text("line 799.")
        assert being_read.bounding_box() == place
        expect(page.get_by_label("Lines that contain")).to_have_value("unfinished")


# Actions


def test_resume_is_offered_only_where_it_works(page, tmp_path):
    folder = str(folders.write(tmp_path / "game"))
    on_a_folder = write_run("on-a-folder", steps=ONE_STEP, state="stopped", max_steps=5, env=[{"id": folder}])
    heading = visit(page, "/runs/on-a-folder").locator("#heading")
    expect(heading.locator("code")).to_have_text(f"rollyard runs resume {on_a_folder.id}")
    expect(heading.get_by_role("button")).to_have_count(0)

    write_run("local-model", state="stopped", model=str(tmp_path), env=[], method="sft", sft={"data": "rows.jsonl"})
    expect(visit(page, "/runs/local-model").locator("#heading code")).to_contain_text("rollyard runs resume")
    write_run("in-python", state="stopped", env=[{"id": "environment"}])
    expect(visit(page, "/runs/in-python").locator("#heading")).to_contain_text("was a Python object, which is gone")


def test_queued_and_stopping_are_said(page):
    with live_run("busy"):
        write_run("waiting", state="queued")
        expect(visit(page, "/runs/waiting")).to_contain_text("slots, with 1 running and 0 ahead of it")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("h1")).to_contain_text("stopped")

        visit(page, "/runs/busy").get_by_role("button", name="Stop").click()
        expect(page.locator("h1")).to_contain_text("stopping")
        expect(page.get_by_role("button", name="Stop")).to_have_count(0)
        expect(visit(page, "/").get_by_role("row", name="busy")).to_contain_text("stopping")


# Finding things


def test_runs_are_found_by_environment_and_by_id_and_are_paged(page):
    oldest, *_ = (write_run(f"many-{number}", env=[{"id": "default/crowded@2"}]) for number in range(52))
    visit(page, "/").get_by_label("Search").fill("CROWDED")
    page.keyboard.press("Enter")
    expect(page.get_by_role("checkbox")).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("td.name a")).to_have_text(["many-1", "many-0"])
    expect(visit(page, f"/?search={oldest.id[-6:]}").locator("td.name a")).to_have_text(["many-0"])
    expect(visit(page, "/?env=default/crowded").get_by_role("checkbox")).to_have_count(50)


def test_the_worst_episodes_and_the_hopeless_tasks_are_one_click_away(page):
    def step(rewards_by_task):
        return [[episode(task, reward) for reward in rewards] for task, rewards in enumerate(rewards_by_task)]

    steps = [step([[1, 1], [1, 1], [0, 0]]), step([[1, 1], [0.5, 1], [0, -2]])]
    write_run("mixed", steps=steps, evals=[(2, "sums", [-5, 1])])
    expect(visit(page, "/runs/mixed").get_by_text("Spread of rewards in a step")).to_be_visible()
    page.get_by_role("link", name="The worst of the last step").click()
    episodes = page.get_by_role("region", name="Episodes")
    expect(episodes.locator("td:nth-child(3)")).to_have_text(["-2", "0", "0.5", "1", "1", "1"])
    expect(page.locator(".histogram tr")).to_have_text(
        [re.compile(rf"{reward}\s+{count}") for reward, count in ((1, 3), (0.5, 1), (0, 1), (-2, 1))]
    )
    labels = set(visit(page, "/runs/mixed/episodes?step=2").locator("td.name").all_text_contents())
    assert {"sums, training task 0", "sums, held-out task 0"} <= labels

    page.get_by_role("link", name="Tasks", exact=True).click()
    for link, row in (
        ("Never succeed: 1", "task 2.*0 of 4"),
        ("Sometimes: 1", "task 1.*3 of 4"),
        ("Always succeed: 1", "task 0.*4 of 4"),
    ):
        page.get_by_role("link", name=link).click()
        expect(page.get_by_role("row").nth(1)).to_contain_text(re.compile(row, re.DOTALL))


def test_runs_with_one_system_prompt_do_not_differ_in_it(page):
    for name, prompt in (("brief", "Be brief."), ("brief-too", "Be brief."), ("kind", "Be kind.")):
        write_run(name, steps=ONE_STEP, prompt=prompt)
    expect(visit(page, "/compare?run=brief&run=brief-too")).not_to_contain_text("prompt")
    row = visit(page, "/compare?run=kind&run=brief").get_by_role("row", name="system prompt")
    expect(row.get_by_role("cell")).to_have_text(["Be brief.", "Be kind."])


# Text


def test_tokens_are_whole_characters_with_visible_newlines_and_true_counts(page):
    long_turn = episode(0, 0, "\n" + "~" * 24_000)
    [turn] = long_turn.turns
    write_run("tokens", steps=[[[episode(0, 1, "答案是四十🙂\nx"), replace(long_turn, turns=[turn, turn])]]])
    sampled = visit(page, "/runs/tokens/episodes/step-000001:0/tokens").locator(".tokens .token")
    assert "".join(sampled.all_text_contents()) == "答案是四十🙂↵\nx"

    count = len(turn.tokens.sampled)
    assert count > 24_000
    expect(visit(page, "/runs/tokens/episodes/step-000001:1/tokens?start=20000").locator("h3")).to_contain_text(
        [re.compile(f"Turn 1, continued.* {count:,} sampled"), re.compile(f"Turn 2.* {count:,} sampled")]
    )


def test_long_and_right_to_left_text_can_be_read_and_badges_have_contrast(page):
    name = "n" * 100
    long_text = "A line of it.\n" * 3000 + "The very end."
    write_run(name, steps=[[[episode(0, 0, long_text), episode(0, 1, "مرحبا بالعالم", outcome="turn_limit")]]])
    visit(page, f"/runs/{name}/episodes/step-000001:0")
    page.get_by_text("more characters").click()
    assert "".join(page.locator("article").first.locator(".assistant pre").all_text_contents()) == long_text
    assert page.evaluate("document.documentElement.scrollHeight") < 2000
    gaps = page.get_by_text("مرحبا").evaluate(
        """pre => { const range = new Range(); range.selectNodeContents(pre);
        const [text, box] = [range, pre].map(each => each.getBoundingClientRect());
        return [text.left - box.left, box.right - text.right]; }"""
    )
    assert gaps[0] > 50 > gaps[1]

    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        for kind in ("completed", "running", "turn_limit", "failed", "queued"):
            badge = page.locator(".badge").first
            badge.evaluate(f"badge => badge.className = 'badge {kind}'")
            assert badge.evaluate(CONTRAST) >= 4.5, (scheme, kind)
    expect(visit(page, "/?search=nnnn").get_by_text("Created (UTC)")).to_be_in_viewport(ratio=1)


def test_an_error_page_has_the_navigation(page):
    visit(page, "/runs/absent")
    page.get_by_role("link", name="Environments").click()
    expect(page.locator("h1")).to_have_text("Environments")


# Evaluations, on either database


def test_signing_in_and_the_main_pages(database, browser, serve, home):
    tasks = [{"prompt": f"{number}", "size": "small" if number < 6 else "large"} for number in range(10)]
    env = Environment(tasks, rewards=[lambda episode: episode.reply == "yes"])
    for name, limit in (("weak", 2), ("strong", 9)):
        model = Recorder(lambda request, limit=limit: "yes" if int(request["messages"][0]["content"]) < limit else "no")
        evaluate(env, base_url=serve(model), model=name, name=name)
    write_run("trained", steps=ONE_STEP, evals=[(0, "sums", [0] * 8), (1, "sums", [1] * 8)])

    with RollyardServer(home) as server, signed_in_page(browser, server) as page:
        expect(page.locator("td.name a")).to_have_text(["trained"])
        expect(visit(page, "/runs/trained")).to_contain_text("Step 1 is better than the start")
        expect(visit(page, "/?search=SUMS&state=completed").locator("td.name a")).to_have_text(["trained"])
        page.get_by_role("link", name="Evaluations").click()
        for name in ("weak", "strong"):
            page.get_by_label(f"Compare {name}").check()
        page.get_by_role("button", name="Compare").click()
        expect(page.locator(".verdict")).to_contain_text(
            re.compile("strong.* is better than weak.*7 won and 0 lost", re.IGNORECASE)
        )

        page.get_by_role("link", name="strong").click()
        page.get_by_role("link", name="size").click()
        expect(page.get_by_role("row", name="large").get_by_role("cell").nth(2)).to_have_text("0.75")
        page.get_by_role("link", name="The worst").click()
        page.get_by_role("link", name="task 9").click()
        expect(page.locator("article")).to_contain_text("Reward 0")
        for tab in ("Tasks", "Settings", "Overview", "Environments", "Searches"):
            with page.expect_navigation() as navigation:
                page.get_by_role("link", name=tab, exact=True).click()
            assert navigation.value.ok, tab


def test_a_group_shows_each_turns_advantage(page):
    def two_turns(reward, last_reply):
        first, second = episode(0, reward, "First."), episode(0, reward, last_reply)
        turns = [replace(first.turns[0], position=1), replace(second.turns[0], position=3)]
        return replace(second, messages=[*first.messages, *second.messages], turns=turns)

    group = Group([two_turns(1, "Won."), two_turns(0, "Lost.")])
    folder = write_run("turns", steps=ONE_STEP)
    folder.episodes.add(1, [with_turn_advantages(group, discount=0.5, estimator="leave_one_out", remove_constant=True)])
    first_id = Client().episodes(folder.id)[0]["id"]
    cards = visit(page, f"/runs/{folder.id}/episodes/{first_id}").locator("article.episode")
    advantages = cards.filter(has_text="Won.").locator(".message").get_by_text("advantage")
    expect(advantages).to_have_text([re.compile(r"\+0\.5"), re.compile(r"\+1")])
