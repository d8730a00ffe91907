"""The demo's corpus: English number, date and time phrases with their Chinese, made by rule."""

from collections.abc import Iterator
from random import Random

_PAIRS = 20_000
_DIGITS = "零一二三四五六七八九"
_UNITS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
)  # fmt: skip
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_MONTHS = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October",
    "November", "December",
)  # fmt: skip
_WEEKDAYS = {
    "Monday": "一", "Tuesday": "二", "Wednesday": "三", "Thursday": "四", "Friday": "五", "Saturday": "六",
    "Sunday": "日",
}  # fmt: skip
_THINGS = {
    "books": "本书", "cats": "只猫", "cars": "辆车", "tickets": "张票", "students": "名学生", "trees": "棵树",
}  # fmt: skip
_DAYTIMES = {"morning": ("上午", 5, 11), "afternoon": ("下午", 1, 5), "evening": ("晚上", 6, 11)}


class SyntheticCorpus:
    def __iter__(self) -> Iterator[tuple[str, str]]:
        random = Random(0)
        for _ in range(_PAIRS):
            yield random.choice((_number, _quantity, _date, _time))(random)

    def __str__(self) -> str:
        return "the synthetic corpus (English number and date phrases to Chinese)"


def english(number: int) -> str:
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            count, rest = divmod(number, size)
            if not rest:
                return f"{_UNITS[count]} {name}"
            joint = " and " if rest < 100 else " "
            return f"{_UNITS[count]} {name}{joint}{english(rest)}"
    tens, units = divmod(number, 10)
    return _UNITS[number] if number < 20 else _TENS[tens - 2] + (f"-{_UNITS[units]}" if units else "")


def chinese(number: int, leading: bool = True) -> str:
    for size, name in ((1000, "千"), (100, "百"), (10, "十")):
        if number >= size:
            count, rest = divmod(number, size)
            head = name if leading and 10 <= number < 20 else _DIGITS[count] + name
            if not rest:
                return head
            gap = "零" if rest < size // 10 else ""
            return head + gap + chinese(rest, leading=False)
    return _DIGITS[number]


def _number(random: Random) -> tuple[str, str]:
    number = random.randrange(10 ** random.choice((2, 3, 4, 4)))
    return english(number), chinese(number)


def _quantity(random: Random) -> tuple[str, str]:
    number = random.randrange(3, 10 ** random.choice((2, 3, 4)))
    thing = random.choice(list(_THINGS))
    return f"{english(number)} {thing}", chinese(number) + _THINGS[thing]


def _date(random: Random) -> tuple[str, str]:
    year = random.randint(1900, 2099)
    month = random.randint(1, 12)
    day = random.randint(1, 28)
    spelled_year = "".join(_DIGITS[int(digit)] for digit in str(year))
    return f"{_MONTHS[month - 1]} {day}, {year}", f"{spelled_year}年{chinese(month)}月{chinese(day)}日"


def _time(random: Random) -> tuple[str, str]:
    weekday = random.choice(list(_WEEKDAYS))
    daytime = random.choice(list(_DAYTIMES))
    name, first, last = _DAYTIMES[daytime]
    hour = random.randint(first, last)
    minute = random.randint(10, 59)
    return (
        f"{weekday} {daytime} at {english(hour)} {english(minute)}",
        f"星期{_WEEKDAYS[weekday]}{name}{'两' if hour == 2 else chinese(hour)}点{chinese(minute)}分",
    )
