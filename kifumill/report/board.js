// Steps through the games of exhibits.py. Text from the run only ever goes into textContent.
// A square is 9 x file + rank, both from 0. A piece is its kind, plus WHITE for White's.
"use strict";

const WHITE = 16;
const PROMOTED = 8;
const KING = 8;
const LETTERS = ["", ..."PLNSBRGK", "+P", "+L", "+N", "+S", "+B", "+R"];
const KANJI = ["", ..."歩香桂銀角飛金玉と杏圭全馬龍"];
const HAND_ORDER = [6, 5, 7, 4, 3, 2, 1];
const SIDES = ["Black", "White"];
const RANKS = "abcdefghi";

const $ = (id) => document.getElementById(id);
const games = JSON.parse($("exhibits").textContent);
let game, positions, ply;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function after(position, move) {
  const square = (at) => 9 * (move[at] - 1) + RANKS.indexOf(move[at + 1]);
  const { turn } = position;
  const board = [...position.board];
  const hands = position.hands.map((hand) => [...hand]);
  const from = move[1] === "*" ? null : square(0);
  const to = square(2);
  if (from === null) {
    const kind = LETTERS.indexOf(move[0]);
    hands[turn][kind - 1] -= 1;
    board[to] = kind + WHITE * turn;
  } else {
    if (board[to]) hands[turn][(board[to] % PROMOTED) - 1] += 1;
    board[to] = board[from] + (move.endsWith("+") ? PROMOTED : 0);
    board[from] = 0;
  }
  return { board, hands, turn: 1 - turn, from, to };
}

function drawPiece(piece) {
  const kind = piece % WHITE;
  const kanji = $("kanji").checked;
  const made = element("div", "piece", element("span", "", (kanji ? KANJI : LETTERS)[kind]));
  made.lang = kanji ? "ja" : "en";
  made.classList.toggle("down", piece > WHITE);
  made.classList.toggle("promoted", kind > KING);
  return made;
}

function drawBoard({ board, from, to }) {
  const files = [8, 7, 6, 5, 4, 3, 2, 1, 0];
  const cells = [...files.map((file) => element("div", "axis", file + 1)), element("div", "")];
  for (let rank = 0; rank < 9; rank++) {
    for (const file of files) {
      const square = 9 * file + rank;
      const cell = element("div", "square", board[square] ? drawPiece(board[square]) : "");
      cell.classList.toggle("from", square === from);
      cell.classList.toggle("to", square === to);
      cells.push(cell);
    }
    cells.push(element("div", "axis", RANKS[rank]));
  }
  $("board").replaceChildren(...cells);
}

function drawHands({ hands, turn }) {
  hands.forEach((hand, side) => {
    const held = HAND_ORDER.filter((kind) => hand[kind - 1]).map((kind) =>
      element("div", "held", drawPiece(kind + WHITE * side), hand[kind - 1] > 1 ? hand[kind - 1] : ""),
    );
    $(`hand${side}`).replaceChildren(element("b", "", SIDES[side]), ...held);
    $(`hand${side}`).classList.toggle("moving", side === turn);
  });
}

const across = (at) => (100 * at) / Math.max(1, game.moves.length);

function drawChances() {
  const known = game.chances.flatMap((chance, at) =>
    chance === null ? [] : [[across(at), 100 * (1 - chance)]],
  );
  $("chances").style.display = known.length > 1 ? "" : "none";
  if (known.length < 2) return;
  const points = [[known[0][0], 100], ...known, [100, known.at(-1)[1]], [100, 100]];
  $("chances").firstChild.setAttribute("points", points.join(" "));
}

function describePlace() {
  const last = game.moves.length;
  const place = ply ? `Move ${ply} of ${last}: ${game.moves[ply - 1]}.` : "Start.";
  const chance = game.chances[ply] ?? null;
  return chance === null ? place : `${place} The search gives Black ${Math.round(100 * chance)}%.`;
}

function markMove() {
  const list = $("moves");
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const button = list.children[ply - 1];
  button?.setAttribute("aria-current", "step");
  const top = button?.offsetTop ?? 0;
  if (top < list.scrollTop || top + 24 > list.scrollTop + list.clientHeight) {
    list.scrollTop = top - list.clientHeight / 2;
  }
}

function goTo(wanted) {
  ply = Math.max(0, Math.min(game.moves.length, wanted));
  drawBoard(positions[ply]);
  drawHands(positions[ply]);
  markMove();
  $("ply").value = ply;
  $("place").textContent = describePlace();
  $("board").setAttribute("aria-label", `Shogi board. ${describePlace()}`);
  for (const end of ["x1", "x2"]) $("marker").setAttribute(end, across(ply));
}

function openGame(index, at = 0) {
  game = games[index];
  positions = [game];
  for (const move of game.moves) positions.push(after(positions.at(-1), move));
  const buttons = game.moves.map((move, before) => {
    const button = element("button", "", `${String(before + 1).padStart(3)} ${move}`);
    button.tabIndex = -1;
    button.onclick = () => goTo(before + 1);
    return button;
  });
  $("moves").replaceChildren(...buttons);
  $("game").selectedIndex = index;
  $("ply").max = game.moves.length;
  $("result").textContent = game.result;
  $("source").textContent = game.source;
  drawChances();
  goTo(at);
}

// Without a Japanese font, different kanji are drawn as the same box, or as boxes of hex digits
// that are not one em wide.
function hasKanjiFont() {
  const [pawn, gold] = ["歩", "金"].map((character) => {
    const pen = document.createElement("canvas").getContext("2d");
    pen.font = "32px serif";
    pen.fillText(character, 0, 32);
    return { picture: pen.canvas.toDataURL(), width: pen.measureText(character).width };
  });
  return pawn.picture !== gold.picture && Math.abs(pawn.width - 32) < 0.5;
}

function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target === $("ply")) return;
  const targets = { ArrowLeft: ply - 1, ArrowRight: ply + 1 };
  if ($("viewer").contains(event.target)) Object.assign(targets, { Home: 0, End: Infinity });
  if (event.key in targets) {
    event.preventDefault();
    goTo(targets[event.key]);
  }
}

$("game").append(...games.map(({ title, moves }) => new Option(`${title} (${moves.length} plies)`)));
$("game").onchange = () => openGame($("game").selectedIndex);
$("kanji").checked = hasKanjiFont();
$("kanji").onchange = () => goTo(ply);
$("ply").oninput = () => goTo($("ply").valueAsNumber);
$("first").onclick = () => goTo(0);
$("back").onclick = () => goTo(ply - 1);
$("forward").onclick = () => goTo(ply + 1);
$("last").onclick = () => goTo(Infinity);
$("chances").onclick = ({ clientX }) => {
  const { left, width } = $("chances").getBoundingClientRect();
  goTo(Math.round(((clientX - left) / width) * game.moves.length));
};
document.addEventListener("keydown", onKey);

// A link that ends in #game-2-move-40 opens there.
const [, number = 1, move = 0] = /^#game-(\d+)-move-(\d+)$/.exec(location.hash) ?? [];
openGame(games[number - 1] ? number - 1 : 0, Number(move));
if (location.hash) $("viewer").scrollIntoView();
