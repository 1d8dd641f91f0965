from rollyard import Environment


def ascii_share(episode):
    return sum(episode.reply.encode()) % 7 / 7


tasks = [{"prompt": f"Task {index}."} for index in range(8)]
env = Environment(tasks[:6], eval_tasks=tasks[6:], rewards=[ascii_share])
