"""Predictions of several hands, put together from those of one."""

from dataclasses import replace

from handhold.results import Interaction
from support.grasps import contact


def joined(main, *others):
    """`main` with the hands of `others`, each with an object of its own."""
    further = [
        Interaction(other.hand, other.object and replace(other.object, id=number), other.contact)
        for number, other in enumerate(others, 2 if main.object else 1)
    ]
    return replace(main, others=further)


def sharing(main, other):
    """`main` with the hand of `other` on its object."""
    return replace(main, others=[Interaction(other.hand, main.object, contact(other.hand, main.object))])


def empty_handed(prediction):
    return replace(prediction, object=None, contact=None)
