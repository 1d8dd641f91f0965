"""The expected gradient of each way of giving advantages, in a world small enough to list every group.

The policy has one logit for each history. The oracle is the derivative, by autograd, of the quantity to be optimised.
"""

import math
from random import Random

import anyio
import pytest
import torch

from rollyard.config import Settings
from rollyard.records import EpisodeRecord, Group, Turn, TurnTokens, Usage
from rollyard.rl.advantages import ADVANTAGE_FUNCTIONS, compute_advantages
from rollyard.rl.teacher import Teacher
from rollyard.rl.training.policy_gradient import minibatches
from rollyard.rl.turn_advantages import with_turn_advantages

ENDINGS = [(1,), (0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1, 0), (0, 1, 1, 1)]
"""Every way to play. The policy's own moves decide whether an episode has one turn, three or four."""
HISTORIES = sorted({moves[:turn] for moves in ENDINGS for turn in range(len(moves))})


def drawn_table(keys, seed):
    rng = Random(seed)
    return {key: rng.uniform(-1, 1) for key in keys}


LOGITS = drawn_table(HISTORIES, 1)
TEACHER_LOGITS = drawn_table(HISTORIES, 2)
STEP_REWARDS = drawn_table([(*history, move) for history in HISTORIES for move in (0, 1)], 3)
FINAL_REWARDS = drawn_table(ENDINGS, 4)


def probability(logits, history, move):
    of_one = 1 / (1 + math.e ** -logits[history])
    return of_one if move else 1 - of_one


def chance_of(logits, moves):
    return math.prod(probability(logits, moves[:turn], move) for turn, move in enumerate(moves))


def total_reward(moves):
    return FINAL_REWARDS[moves] + sum(STEP_REWARDS[moves[: turn + 1]] for turn in range(len(moves)))


def derivative(function):
    logits = {
        history: torch.tensor(logit, dtype=torch.float64, requires_grad=True) for history, logit in LOGITS.items()
    }
    function(logits).backward()
    return {history: logit.grad.item() for history, logit in logits.items()}


def expected_reward(logits):
    return sum(chance_of(logits, moves) * total_reward(moves) for moves in ENDINGS)


class Chance:
    """A source of random choices that begins with the given ones, and notes the others that it could have made."""

    def __init__(self, choices):
        self.choices = list(choices)
        self.made = 0
        self.probability = 1
        self.not_taken = []

    def choose(self, probabilities):
        if self.made == len(self.choices):
            self.not_taken += [[*self.choices, other] for other in range(1, len(probabilities))]
            self.choices.append(0)
        choice = self.choices[self.made]
        self.made += 1
        self.probability *= probabilities[choice]
        return choice


def play(chance):
    """An episode. The world says only whether the sum of the moves is odd, so states recur."""
    moves = ()
    while moves not in ENDINGS:
        moves += (chance.choose([probability(LOGITS, moves, move) for move in (0, 1)]),)
    messages = []
    turns = []
    for turn, move in enumerate(moves):
        history = moves[:turn]
        reply = {"role": "assistant", "content": str(move)}
        messages += [{"role": "user", "content": str(sum(history) % 2)}, reply]
        tokens = TurnTokens(history, [move], [math.log(probability(LOGITS, history, move))], [0])
        reward = STEP_REWARDS[(*history, move)]
        turns.append(Turn(reply, Usage(sampled_tokens=1), tokens=tokens, position=len(messages) - 1, reward=reward))
    return EpisodeRecord(
        env="maze", task=0, seed=0, outcome="completed", reward=total_reward(moves), messages=messages, turns=turns
    )


def play_group(chance, size):
    return Group(play(chance) for _ in range(size))


def expected_gradient(make_group, settings):
    """The mean, over every group, of what the learner is given: each token's weight times its score function."""
    gradient = dict.fromkeys(HISTORIES, 0)
    total_probability = 0
    to_try = [[]]
    while to_try:
        chance = Chance(to_try.pop())
        group = make_group(chance)
        to_try += chance.not_taken
        total_probability += chance.probability
        for minibatch, _ in minibatches([group], settings):
            for sequence in (sequence for example in minibatch.examples for sequence in example):
                history = tuple(sequence.context)
                score = sequence.targets[0] - probability(LOGITS, history, 1)
                gradient[history] += chance.probability * sequence.token_weights[0] * score
    assert total_probability == pytest.approx(1)
    return gradient


def with_credit(size, *, discount=1, estimator="leave_one_out"):
    options = {"discount": discount, "estimator": estimator, "remove_constant": True}
    return lambda chance: with_turn_advantages(play_group(chance, size), **options)


@pytest.mark.parametrize(
    ("size", "estimator", "episodes"), [(2, "leave_one_out", 2), (3, "leave_one_out", 3), (3, "centered", 2)]
)
def test_credit_for_each_turn_gives_the_policy_gradient(size, estimator, episodes):
    expected = {history: episodes * slope for history, slope in derivative(expected_reward).items()}
    assert expected_gradient(with_credit(size, estimator=estimator), Settings()) == pytest.approx(expected)


@pytest.mark.parametrize("discount", [0, 0.6])
def test_a_discount_gives_the_gradient_of_each_visited_historys_discounted_value(discount):
    def value_of_move(history, move):
        """Bellman's equation, for the present policy."""
        moves = (*history, move)
        if moves in ENDINGS:
            return STEP_REWARDS[moves] + FINAL_REWARDS[moves]
        later = sum(probability(LOGITS, moves, each) * value_of_move(moves, each) for each in (0, 1))
        return STEP_REWARDS[moves] + discount * later

    def objective(logits):
        return sum(
            3 * chance_of(LOGITS, history) * probability(logits, history, move) * value_of_move(history, move)
            for history in HISTORIES
            for move in (0, 1)
        )

    assert expected_gradient(with_credit(3, discount=discount), Settings()) == pytest.approx(derivative(objective))


def reverse_kl(logits):
    """KL(policy || teacher) of the next move, summed over histories, each as often as the present policy meets it."""
    total = 0
    for history in HISTORIES:
        for move in (0, 1):
            own = probability(logits, history, move)
            total += chance_of(LOGITS, history) * own * torch.log(own / probability(TEACHER_LOGITS, history, move))
    return total


@pytest.mark.parametrize("weight", [1, 0.25])
def test_a_teacher_gives_the_gradient_of_the_reverse_kl_mixed_with_that_of_the_reward(weight):
    async def score(batch):
        return [
            [math.log(probability(TEACHER_LOGITS, tuple(each.context), each.targets[0])) for each in example]
            for example in batch
        ]

    def make_group(chance):
        group = compute_advantages(play_group(chance, 2), ADVANTAGE_FUNCTIONS["leave_one_out"], remove_constant=True)
        [taught] = anyio.run(Teacher(score, template=None, context_length=None).teach, [group], None)
        return taught

    expected = derivative(lambda logits: 2 * ((1 - weight) * expected_reward(logits) - weight * reverse_kl(logits)))
    settings = Settings(teacher={"model": "teacher", "weight": weight})
    assert expected_gradient(make_group, settings) == pytest.approx(expected)
