"""The chat page."""

from fastapi import APIRouter


def routes(defaults: object) -> APIRouter:
    return APIRouter()
